"""An fsspec store that has objects and no folders, like a GCS bucket."""

import io

import fsspec

from tests.orca.data.storage.places import Place


class Bucket(fsspec.AbstractFileSystem):
    """Behaves as gcsfs does where that matters to orca.

    `makedirs` and `rmdir` do nothing, a listing is cached until it is invalidated, an object whose
    name ends in a slash marks a folder, and a folder opens as an empty file. It is stricter than
    gcsfs in one way: `info` knows only objects.
    """

    protocol = "bucket"
    objects = {}  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://")

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def info(self, path, **arguments):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(self.objects[path])}

    def ls(self, path, detail=True, **arguments):
        if path not in self.dircache:
            found = {}
            for key in [key for key in self.objects if key.startswith(f"{path}/")]:
                name, is_deeper, _ = key.removeprefix(f"{path}/").partition("/")
                folder = {"name": f"{path}/{name}".rstrip("/"), "type": "directory", "size": 0}
                found[name] = folder if is_deeper or not name else self.info(key)
            self.dircache[path] = list(found.values()) or [self.info(path)]
        return self.dircache[path]

    def _open(self, path, mode="rb", **arguments):
        if mode == "rb":
            self.ls(path)
            return io.BytesIO(self.objects.get(path, b""))

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    Bucket.objects[path] = self.getvalue()
                super().close()

        return Upload()

    def cp_file(self, source, target, **arguments):
        self.info(source)
        self.objects[target] = self.objects[source]

    def rm_file(self, path):
        self.info(path)
        del self.objects[path]


def in_bucket(name):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    start = f"models/{name}/"

    def files():
        keys = [key for key in list(Bucket.objects) if key.startswith(start) and key[-1] != "/"]
        return {key.removeprefix(start): Bucket.objects[key] for key in keys}

    return Place(f"bucket://models/{name}", files)
