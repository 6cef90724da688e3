"""Unpickles arrays, frames and plain values, and refuses what would run other code."""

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

_NAMES = re.compile(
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
_PANDAS = (DataFrame, Series, Index, ExtensionArray, ExtensionDtype, BaseOffset)


class PlainSerializer(CPickleSerializer):
    def loads(self, obj: bytes, encoding: str = "bytes") -> Any:
        return _Unpickler(io.BytesIO(obj), encoding=encoding).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _zone_maker
        if name.isidentifier() and _NAMES.fullmatch(f"{module}.{name}"):
            return super().find_class(module, name)
        if name.isidentifier() and re.fullmatch(r"pandas(\.(arrays|core|_libs)(\.\w+)*)?", module):
            found = super().find_class(module, name)
            if isinstance(found, type) and issubclass(found, _PANDAS):
                return found
        raise _refusal(f"{module}.{name}")


def _zone_maker(owner: Any, name: str) -> Any:
    """A time zone is pickled as a call of this one attribute."""
    if owner is not ZoneInfo or name != "_unpickle":
        raise _refusal(f"the attribute {name}")
    return getattr(owner, name)


def _refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"The saved shards refer to {what}, and loading that runs code from the files. Pass "
        "trusted=True, or set OrcaContext.trust_saved_code, if you trust their source."
    )
