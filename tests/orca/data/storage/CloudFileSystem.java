import java.io.File;
import java.io.IOException;
import java.net.URI;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.RawLocalFileSystem;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.token.Token;

/**
 * Stands in for a cloud's connector: gs://bucket/a/b is the local file /a/b.
 *
 * <p>Opening a file needs fs.cloud.key. On a host whose name begins with "secure" it also needs a
 * delegation token, except in the JVM that has the login, which alone can get one.
 */
public class CloudFileSystem extends RawLocalFileSystem {
  private URI address;

  @Override
  public void initialize(URI uri, Configuration conf) throws IOException {
    super.initialize(uri, conf);
    address = URI.create(uri.getScheme() + "://" + uri.getAuthority());
  }

  @Override
  public URI getUri() {
    return address == null ? super.getUri() : address;
  }

  @Override
  public FileStatus getFileStatus(Path path) throws IOException {
    super.getFileStatus(path); // throws if nothing is there
    File file = pathToFile(path);
    return new FileStatus(file.length(), file.isDirectory(), 1, 1 << 25, 0, makeQualified(path));
  }

  @Override
  public FSDataInputStream open(Path path, int bufferSize) throws IOException {
    if (!"right".equals(getConf().get("fs.cloud.key"))) {
      throw new IOException("fs.cloud.key is wrong");
    }
    if (address.getHost().startsWith("secure") && !Boolean.getBoolean("cloud.login")) {
      Text service = new Text(getCanonicalServiceName());
      if (UserGroupInformation.getCurrentUser().getCredentials().getToken(service) == null) {
        throw new IOException("no delegation token");
      }
    }
    return super.open(path, bufferSize);
  }

  @Override
  public String getCanonicalServiceName() {
    return address.getHost();
  }

  @Override
  public Token<?> getDelegationToken(String renewer) throws IOException {
    if (!Boolean.getBoolean("cloud.login")) {
      throw new IOException("no login");
    }
    Text service = new Text(getCanonicalServiceName());
    return new Token<>(new byte[] {1}, new byte[] {2}, new Text("CLOUD"), service);
  }
}
