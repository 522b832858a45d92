import com.zaxxer.hikari.HikariDataSource;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.locks.LockSupport;
import org.postgresql.ds.PGSimpleDataSource;

/** Plays plans. lab/src/client/program.rs has the format. */
public class WithHikari {
    static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in));
    static long start;

    public static void main(String[] arguments) throws Exception {
        for (String header; (header = INPUT.readLine()) != null; ) {
            play(header.split("\t"));
        }
    }

    static void play(String[] header) throws Exception {
        int size = Integer.parseInt(header[0]);
        boolean tls = header[1].equals("true"), ping = header[2].equals("true");
        double until = Double.parseDouble(header[3]);
        var clients = new ArrayList<String[]>();
        for (String line; !(line = INPUT.readLine()).isEmpty(); ) {
            clients.add(line.split("\f"));
        }
        var results = new StringBuffer();
        var threads = Executors.newFixedThreadPool(2 * size);
        try (var pool = fill(size, tls, header[4])) {
            System.out.println("ready");
            INPUT.readLine();
            start = System.nanoTime();
            var running = new ArrayList<Future<?>>();
            for (var client : clients) {
                double at = Double.parseDouble(client[0]);
                sleepUntil(at);
                running.add(threads.submit(() -> {
                    double arrived = at;
                    int turn = 0;
                    do {
                        var fields = client[1 + turn++ % (client.length - 1)].split("\t");
                        results.append(request(pool, ping, arrived, fields));
                    } while ((arrived = now()) < until);
                }));
            }
            for (var client : running) {
                client.get();
            }
        } finally {
            threads.shutdown();
        }
        System.out.println(results);
    }

    static HikariDataSource fill(int size, boolean tls, String warmUp) throws SQLException {
        var server = new PGSimpleDataSource();
        server.setUrl(System.getenv("JDBC_URL"));
        server.setSslMode(tls ? "require" : "disable");
        var pool = new HikariDataSource();
        pool.setDataSource(server);
        pool.setMaximumPoolSize(size);
        var all = new ArrayList<java.sql.Connection>();
        while (all.size() < size) {
            all.add(pool.getConnection());
        }
        for (var connection : all) {
            connection.createStatement().execute(warmUp);
            connection.close();
        }
        return pool;
    }

    static String request(HikariDataSource pool, boolean ping, double arrived, String[] fields) {
        double paused = 0;
        var failure = "";
        try (var connection = pool.getConnection()) {
            if (ping && !connection.isValid(0)) {
                throw new SQLException("the ping failed");
            }
            connection.setAutoCommit(fields[1].equals("false"));
            for (int index = 2; index < fields.length; index++) {
                if (Character.isDigit(fields[index].charAt(0))) {
                    double before = now();
                    sleepUntil(before + Double.parseDouble(fields[index]));
                    paused += now() - before;
                } else {
                    try (var statement = connection.prepareStatement(fields[index])) {
                        statement.execute();
                    }
                }
            }
            if (!connection.getAutoCommit()) {
                connection.commit();
            }
        } catch (SQLException error) {
            failure = error.toString().replace('\n', ' ');
        }
        return fields[0] + "\t" + arrived + "\t" + now() + "\t" + paused + "\t" + failure + "\n";
    }

    static double now() {
        return (System.nanoTime() - start) / 1e9;
    }

    static void sleepUntil(double time) {
        while (now() < time) {
            LockSupport.parkNanos((long) ((time - now()) * 1e9));
        }
    }
}
