import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** Curator's locks, a thread for each caller, behind the protocol of harness/program-worker.ts. */
public class CuratorWorker {
  static final ExecutorService THREADS = Executors.newCachedThreadPool();

  /** A failure ends the process, which the threads would otherwise keep alive. */
  public static void main(String[] args) {
    try {
      serve(new BufferedReader(new InputStreamReader(System.in)));
    } catch (Exception error) {
      error.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  static void serve(BufferedReader input) throws Exception {
    CuratorFramework client = null;
    String url = "";
    for (String line; (line = input.readLine()) != null; ) {
      Map<String, String> job = new HashMap<>();
      for (String field : line.split("\t")) {
        String[] parts = field.split("=", 2);
        job.put(parts[0], parts[1]);
      }
      if (!job.get("url").equals(url)) {
        if (client != null) client.close();
        client = connect(url = job.get("url"));
      }
      System.out.println(new Run(client, job).measure());
    }
  }

  static CuratorFramework connect(String url) throws InterruptedException {
    CuratorFramework client =
        CuratorFrameworkFactory.newClient(
            URI.create(url).getAuthority(), new ExponentialBackoffRetry(100, 3));
    client.start();
    client.blockUntilConnected();
    return client;
  }

  interface Body {
    void run() throws Exception;
  }

  static void holding(InterProcessLock lock, Body body) throws Exception {
    lock.acquire();
    try {
      body.run();
    } finally {
      lock.release();
    }
  }

  /** The counterpart of harness/load.ts. Times are nanoseconds. */
  static class Run {
    final CuratorFramework client;
    final Map<String, String> job;
    final String path;
    final long end;
    final FileChannel counters;
    final List<Future<?>> tasks = new ArrayList<>();
    final StringBuffer waits = new StringBuffer();
    final AtomicInteger freshKeys = new AtomicInteger();
    final AtomicInteger calls = new AtomicInteger();
    final AtomicInteger updates = new AtomicInteger();
    final AtomicInteger overlaps = new AtomicInteger();
    int holders;

    Run(CuratorFramework client, Map<String, String> job) throws Exception {
      this.client = client;
      this.job = job;
      path = "/curator/" + job.get("prefix");
      end = System.nanoTime() + (long) (real("seconds") * 1e9);
      Path file = Path.of(job.get("counterFile"));
      counters = FileChannel.open(file, StandardOpenOption.READ, StandardOpenOption.WRITE);
    }

    String measure() throws Exception {
      if (job.containsKey("arrivals")) onSchedule((long) (1e9 / real("arrivals")));
      else for (int caller = 0; caller < whole("callers"); caller++) start(this::backToBack);
      for (Future<?> task : tasks) task.get();
      counters.close();
      return calls + " " + updates + " " + overlaps + waits;
    }

    void start(Body body) {
      tasks.add(
          THREADS.submit(
              () -> {
                body.run();
                return null;
              }));
    }

    void backToBack() throws Exception {
      for (long now; (now = System.nanoTime()) < end; ) call(now);
    }

    void onSchedule(long gap) {
      long first = System.nanoTime() + gap * whole("index") / whole("processes");
      for (long next = first; next < end; next += gap) {
        long due = next;
        while (System.nanoTime() < due) LockSupport.parkNanos(due - System.nanoTime());
        start(() -> call(due));
      }
    }

    void call(long start) throws Exception {
      Body entered = () -> waits.append(" " + (System.nanoTime() - start) / 1000);
      if (job.get("keys").equals("fresh")) callFresh(entered);
      else if (job.containsKey("limit")) holdPermit(entered);
      else callContended(entered);
      if (System.nanoTime() < end) calls.incrementAndGet();
    }

    void callFresh(Body entered) throws Exception {
      Body body =
          () -> {
            entered.run();
            hold();
          };
      InterProcessLock lock = freshLock();
      switch (job.getOrDefault("nested", "")) {
        case "same-key" -> holding(lock, () -> holding(lock, body));
        case "other-key" -> holding(lock, () -> holding(freshLock(), body));
        default -> holding(lock, body);
      }
    }

    InterProcessLock freshLock() {
      if (!job.containsKey("keysPerCall")) return new InterProcessMutex(client, freshPath());
      List<String> paths = Stream.generate(this::freshPath).limit(whole("keysPerCall")).toList();
      return new InterProcessMultiLock(client, paths);
    }

    String freshPath() {
      return path + "-" + job.get("index") + "-" + freshKeys.getAndIncrement();
    }

    void callContended(Body entered) throws Exception {
      ThreadLocalRandom random = ThreadLocalRandom.current();
      boolean skewed = job.get("keys").equals("skewed");
      int slot = skewed ? (int) Math.pow(whole("slots"), random.nextDouble()) - 1 : 0;
      boolean reads = random.nextDouble() < real("readers");
      holding(
          contendedLock(path + "-" + slot, reads),
          () -> {
            entered.run();
            int value = read(slot, 1).getInt();
            hold();
            if (!reads) {
              write(slot, value + 1);
              updates.incrementAndGet();
            } else if (read(slot, 1).getInt() != value) {
              overlaps.incrementAndGet();
            }
          });
    }

    InterProcessLock contendedLock(String key, boolean reads) {
      if (!job.containsKey("readers")) return new InterProcessMutex(client, key);
      InterProcessReadWriteLock lock = new InterProcessReadWriteLock(client, key);
      return reads ? lock.readLock() : lock.writeLock();
    }

    void holdPermit(Body entered) throws Exception {
      try (Lease permit = new InterProcessSemaphoreV2(client, path, whole("limit")).acquire()) {
        entered.run();
        if (countHolders(+1) > whole("limit")) overlaps.incrementAndGet();
        hold();
        countHolders(-1);
      }
    }

    /** Each process keeps the number of its holders in a counter of its own. Returns their sum. */
    synchronized int countHolders(int change) throws Exception {
      write(whole("index"), holders += change);
      int total = 0;
      ByteBuffer cells = read(0, whole("processes"));
      while (cells.hasRemaining()) total += cells.getInt();
      return total;
    }

    void hold() throws InterruptedException {
      if (job.containsKey("hold")) Thread.sleep(whole("hold"));
    }

    ByteBuffer read(int slot, int count) throws Exception {
      ByteBuffer cells = ByteBuffer.allocate(4 * count).order(ByteOrder.LITTLE_ENDIAN);
      counters.read(cells, 4 * slot);
      return cells.rewind();
    }

    void write(int slot, int value) throws Exception {
      ByteBuffer cell = ByteBuffer.allocate(4).order(ByteOrder.LITTLE_ENDIAN);
      counters.write(cell.putInt(0, value), 4 * slot);
    }

    int whole(String name) {
      return Integer.parseInt(job.get(name));
    }

    double real(String name) {
      return Double.parseDouble(job.getOrDefault(name, "0"));
    }
  }
}
