import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** Curator's mutex, a thread for each caller, behind the protocol of harness/program-worker.ts. */
public class CuratorWorker {
  public static void main(String[] args) throws Exception {
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
    ExecutorService threads = Executors.newCachedThreadPool();
    CuratorFramework client = null;
    String url = "";
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ", 7);
      if (!words[0].equals(url)) {
        if (client != null) client.close();
        client = connect(url = words[0]);
      }
      System.out.println(new Run(client, words).measure(threads));
    }
    System.exit(0);
  }

  static CuratorFramework connect(String url) throws InterruptedException {
    CuratorFramework client =
        CuratorFrameworkFactory.newClient(
            URI.create(url).getAuthority(), new ExponentialBackoffRetry(100, 3));
    client.start();
    client.blockUntilConnected();
    return client;
  }

  static class Run {
    final CuratorFramework client;
    final int callers;
    final boolean hot;
    final long end;
    final String path;
    final FileChannel counter;
    final AtomicInteger freshKeys = new AtomicInteger();
    final AtomicInteger calls = new AtomicInteger();

    Run(CuratorFramework client, String[] words) throws Exception {
      this.client = client;
      callers = Integer.parseInt(words[1]);
      hot = words[2].equals("hot");
      end = System.nanoTime() + Long.parseLong(words[3]) * 1_000_000;
      path = "/curator/" + words[4] + (hot ? "" : "-" + words[5] + "-");
      counter =
          FileChannel.open(Path.of(words[6]), StandardOpenOption.READ, StandardOpenOption.WRITE);
    }

    String measure(ExecutorService threads) throws Exception {
      Callable<CharSequence> caller = this::callUntilTheEnd;
      StringBuilder waits = new StringBuilder();
      for (Future<CharSequence> part : threads.invokeAll(Collections.nCopies(callers, caller))) {
        waits.append(part.get());
      }
      counter.close();
      return calls + waits.toString();
    }

    CharSequence callUntilTheEnd() throws Exception {
      StringBuilder waits = new StringBuilder();
      for (long start = System.nanoTime(); start < end; ) {
        InterProcessMutex mutex =
            new InterProcessMutex(client, hot ? path : path + freshKeys.getAndIncrement());
        mutex.acquire();
        try {
          waits.append(' ').append((System.nanoTime() - start) / 1000);
          if (hot) increment();
        } finally {
          mutex.release();
        }
        start = System.nanoTime();
        if (start < end) calls.incrementAndGet();
      }
      return waits;
    }

    void increment() throws Exception {
      ByteBuffer cell = ByteBuffer.allocate(4).order(ByteOrder.LITTLE_ENDIAN);
      counter.read(cell, 0);
      counter.write(cell.putInt(0, cell.getInt(0) + 1).rewind(), 0);
    }
  }
}
