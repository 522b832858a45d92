# psql has no pool: each turn is a run of its own.
echo "version: $(psql --version)"
while :; do
    said=$(psql --no-psqlrc --tuples-only --no-align --command "SELECT 'ok'" 2>&1)
    echo connect: $said
    sleep 0.2
done
