import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** A Java service that uses Curator's mutex. It answers each command with a line. */
public class CuratorPeer {
  public static void main(String[] args) throws Exception {
    CuratorFramework client =
        CuratorFrameworkFactory.newClient(args[0], new ExponentialBackoffRetry(10, 10));
    client.start();
    client.blockUntilConnected();
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
    InterProcessMutex mutex = null;
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ");
      switch (words[0]) {
        case "acquire": // PATH MILLISECONDS
          mutex = new InterProcessMutex(client, words[1]);
          mutex.makeRevocable(lock -> System.out.println("revoked"));
          System.out.println(mutex.acquire(Long.parseLong(words[2]), TimeUnit.MILLISECONDS));
          break;
        case "release":
          mutex.release();
          System.out.println("released");
          break;
        default: // count PATH FILE TIMES
          count(new InterProcessMutex(client, words[1]), Path.of(words[2]), words[3]);
          System.out.println("counted");
      }
    }
    System.exit(0);
  }

  static void count(InterProcessMutex mutex, Path file, String times) throws Exception {
    for (int left = Integer.parseInt(times); left > 0; left--) {
      mutex.acquire();
      int seen = Integer.parseInt(Files.readString(file));
      Thread.sleep(1);
      Files.writeString(file, Integer.toString(seen + 1), StandardOpenOption.WRITE);
      mutex.release();
    }
  }
}
