"""The serializers with which Spark writes saved shards, and reads those that are not trusted."""

import io
import pickle
import re
from typing import Any
from zoneinfo import ZoneInfo

from pandas import DataFrame, Index, Series
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.tseries.offsets import BaseOffset
from pyspark.serializers import CPickleSerializer

from learn.errors import CheckpointError
from learn.state import stored_code

_ALLOWED_NAMES = re.compile(
    r"""builtins\.(set|frozenset|slice|range|complex|bytearray)
    |collections\.(OrderedDict|Counter|deque)
    |datetime\.(date|time|datetime|timedelta|timezone)|decimal\.Decimal|zoneinfo\.ZoneInfo
    |pytz\.(_UTC|_p)|dateutil\.tz\.tz\.(tzutc|tzoffset)
    |numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))
    |pandas\.(NA|Interval|Period|core\.internals\.managers\.(Single)?BlockManager
        |core\.indexes\.\w+\._new_\w*Index
        |_libs\.(missing\.NA|interval\.Interval|internals\._unpickle_block
            |(arrays|interval)\.__pyx_unpickle_\w+|tslibs\.period\.Period
            |tslibs\.\w+\._+(unpickle_timestamp|timedelta_unpickle|nat_unpickle)))
    |pyarrow\.lib\.(_restore_array|type_for_alias|py_buffer|chunked_array|(large_)?list_|field)
    |pyspark\.ml\.linalg\.(Dense|Sparse)Vector|PIL\.Image\.Image""",
    re.VERBOSE,
)
_ALLOWED_PANDAS_BASES = (DataFrame, Series, Index, ExtensionArray, ExtensionDtype, BaseOffset)


class StoredSerializer(CPickleSerializer):
    """Spark's pickle serializer, with a pickler that names orca's classes by their public paths."""

    def dumps(self, obj: Any) -> bytes:
        stored_code.Pickler(buffer := io.BytesIO(), protocol=5).dump(obj)
        return buffer.getvalue()


class RestrictedSerializer(CPickleSerializer):
    """Spark's pickle serializer, with an unpickler that loads only the allowed names."""

    def loads(self, obj: bytes, encoding: str = "bytes") -> Any:
        return _RestrictedUnpickler(io.BytesIO(obj), encoding=encoding).load()


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _restricted_getattr
        if name.isidentifier() and _ALLOWED_NAMES.fullmatch(f"{module}.{name}"):
            return super().find_class(module, name)
        if name.isidentifier() and re.fullmatch(r"pandas(\.(arrays|core|_libs)(\.\w+)*)?", module):
            attribute = super().find_class(module, name)
            if isinstance(attribute, type) and issubclass(attribute, _ALLOWED_PANDAS_BASES):
                return attribute
        raise _untrusted_error(f"{module}.{name}")


def _restricted_getattr(owner: Any, name: str) -> Any:
    """Replaces `getattr`, and allows only the attribute through which a ZoneInfo is unpickled."""
    if owner is not ZoneInfo or name != "_unpickle":
        raise _untrusted_error(f"the attribute {name}")
    return getattr(owner, name)


def _untrusted_error(what: str) -> CheckpointError:
    return CheckpointError(
        f"The saved shards refer to {what}, and loading that runs code from the files. Pass "
        "trusted=True, or set OrcaContext.trust_saved_code, if you trust their source."
    )
