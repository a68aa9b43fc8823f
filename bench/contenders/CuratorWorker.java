import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.Socket;
import java.net.URI;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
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
    Counters counters = null;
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
        counters = new Counters(URI.create(job.get("dataUrl")));
      }
      System.out.println(new Run(client, counters, job).measure());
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

  /** The counterpart of harness/counters.ts, with a connection for each command in flight. */
  static class Counters {
    record Link(Socket socket, BufferedReader replies) {}

    final URI redis;
    final Queue<Link> idle = new ConcurrentLinkedQueue<>();

    Counters(URI redis) {
      this.redis = redis;
    }

    int read(int slot) throws Exception {
      return command("GET counter:" + slot);
    }

    void write(int slot, int value) throws Exception {
      command("SET counter:" + slot + " " + value);
    }

    /** Returns the number in the reply, or 0 if it has none. */
    int command(String text) throws Exception {
      Link link = idle.poll();
      if (link == null) {
        Socket socket = new Socket(redis.getHost(), redis.getPort());
        socket.setTcpNoDelay(true);
        link = new Link(socket, new BufferedReader(new InputStreamReader(socket.getInputStream())));
      }
      link.socket.getOutputStream().write((text + "\r\n").getBytes());
      String head = link.replies.readLine();
      if (head.startsWith("-")) throw new IllegalStateException(head);
      boolean isString = head.startsWith("$") && !head.equals("$-1");
      int value = isString ? Integer.parseInt(link.replies.readLine()) : 0;
      if (head.startsWith(":")) value = Integer.parseInt(head.substring(1));
      idle.add(link);
      return value;
    }
  }

  /** The counterpart of harness/load.ts. Times are nanoseconds. */
  static class Run {
    final CuratorFramework client;
    final Map<String, String> job;
    final String path;
    final long end;
    final Counters counters;
    final List<Future<?>> tasks = new ArrayList<>();
    final StringBuffer times = new StringBuffer();
    final AtomicInteger freshKeys = new AtomicInteger();
    final AtomicInteger calls = new AtomicInteger();
    final AtomicInteger updates = new AtomicInteger();
    final AtomicInteger overlaps = new AtomicInteger();

    Run(CuratorFramework client, Counters counters, Map<String, String> job) {
      this.client = client;
      this.counters = counters;
      this.job = job;
      path = "/curator/" + job.get("prefix");
      end = System.nanoTime() + (long) (real("seconds") * 1e9);
    }

    String measure() throws Exception {
      if (job.containsKey("arrivals")) onSchedule((long) (1e9 / real("arrivals")));
      else for (int caller = 0; caller < whole("callers"); caller++) start(this::backToBack);
      for (Future<?> task : tasks) task.get();
      return calls + " " + updates + " " + overlaps + times;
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
      if (job.get("keys").equals("fresh")) callFresh();
      else if (job.containsKey("limit")) holdPermit();
      else callContended();
      long now = System.nanoTime();
      times.append(" " + (now - start) / 1000);
      if (now < end) calls.incrementAndGet();
    }

    void callFresh() throws Exception {
      Body body = () -> {};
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

    int pickSlot() {
      if (!job.get("keys").equals("skewed")) return 0;
      return (int) Math.pow(whole("slots"), ThreadLocalRandom.current().nextDouble()) - 1;
    }

    void callContended() throws Exception {
      int slot = pickSlot();
      boolean reads = ThreadLocalRandom.current().nextDouble() < real("readers");
      holding(
          contendedLock(path + "-" + slot, reads),
          () -> {
            int value = counters.read(slot);
            hold();
            if (!reads) {
              counters.write(slot, value + 1);
              updates.incrementAndGet();
            } else if (counters.read(slot) != value) {
              overlaps.incrementAndGet();
            }
          });
    }

    InterProcessLock contendedLock(String key, boolean reads) {
      if (!job.containsKey("readers")) return new InterProcessMutex(client, key);
      InterProcessReadWriteLock lock = new InterProcessReadWriteLock(client, key);
      return reads ? lock.readLock() : lock.writeLock();
    }

    void holdPermit() throws Exception {
      int slot = pickSlot();
      int limit = whole("limit");
      try (Lease permit = new InterProcessSemaphoreV2(client, path + "-" + slot, limit).acquire()) {
        if (counters.command("INCRBY holders:" + slot + " 1") > limit) overlaps.incrementAndGet();
        hold();
        counters.command("INCRBY holders:" + slot + " -1");
      }
    }

    void hold() throws InterruptedException {
      if (job.containsKey("hold")) Thread.sleep(whole("hold"));
    }

    int whole(String name) {
      return Integer.parseInt(job.get(name));
    }

    double real(String name) {
      return Double.parseDouble(job.getOrDefault(name, "0"));
    }
  }
}
