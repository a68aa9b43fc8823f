import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** Writes a snapshot in which /worn/k has two sequence numbers left. */
public class WornKey {
  public static void main(String[] args) throws Exception {
    DataTree tree = new DataTree();
    for (String path : new String[] {"/worn", "/worn/k"}) {
      tree.createNode(path, new byte[0], ZooDefs.Ids.OPEN_ACL_UNSAFE, 0, -1, 1, 0);
    }
    tree.setCversionPzxid("/worn/k", Integer.MAX_VALUE - 2, 1);
    tree.lastProcessedZxid = 1;
    File directory = new File(args[0]);
    new FileTxnSnapLog(directory, directory).save(tree, new ConcurrentHashMap<>(), true);
  }
}
