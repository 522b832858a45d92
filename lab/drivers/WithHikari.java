import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.concurrent.Callable;
import java.util.function.Consumer;
import org.postgresql.ds.PGSimpleDataSource;
import org.postgresql.util.DriverInfo;

public class WithHikari {
    public static void main(String[] arguments) throws Exception {
        var server = new PGSimpleDataSource();
        server.setUrl(System.getenv("JDBC_URL"));
        server.setSslMode(System.getenv("PGSSLMODE"));
        server.setSslRootCert(System.getenv("PGSSLROOTCERT"));

        var pool = new HikariDataSource();
        pool.setDataSource(server);
        pool.setMaximumPoolSize(2);
        pool.setConnectionTimeout(500);

        System.out.println("version: " + DriverInfo.DRIVER_FULL_NAME);
        while (true) {
            turn("connect", server::getConnection, connection -> {});
            turn("pool", pool::getConnection, pool::evictConnection);
            Thread.sleep(200);
        }
    }

    static void turn(String way, Callable<Connection> connect, Consumer<Connection> discard)
            throws Exception {
        String said;
        try (var connection = connect.call()) {
            var rows = connection.createStatement().executeQuery("SELECT 'ok'");
            rows.next();
            said = rows.getString(1);
            discard.accept(connection);
        } catch (SQLException error) {
            said = "[" + error.getSQLState() + "] " + error;
            for (var cause = error.getCause(); cause != null; cause = cause.getCause()) {
                said += ", caused by " + cause;
            }
        }
        System.out.println(way + ": " + said);
    }
}
