"""Opens a file, compressed or not, as bytes or as lines of text."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from learn.errors import ArgumentError, DataError
from orca.data import storage
from orca.data.pandas._files import File, as_data_error

_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"PAR1\x15": "a Parquet file. Use read_parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
}
_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class Decoding:
    encoding: str = "utf-8"
    errors: str = "strict"

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
            codecs.lookup_error(self.errors)
        except (LookupError, TypeError) as error:
            raise ArgumentError(
                f"Check encoding={self.encoding!r} and encoding_errors={self.errors!r}: {error}."
            ) from None

    def lines(self, file: File) -> Iterator[str]:
        """With their own line ends. A byte-order mark outranks the encoding."""
        number = 0
        with opened(file) as stream:
            start = stream.peek(8)
            for magic, what in _NOT_TEXT.items():
                if start.startswith(magic):
                    raise DataError(f"{file} is {what}.")
            encoding = next((e for m, e in _MARKS.items() if start.startswith(m)), self.encoding)
            try:
                text = io.TextIOWrapper(stream, encoding, self.errors, newline="")
                for number, line in enumerate(text, 1):
                    if "\0" in line:
                        raise DataError(
                            f"Line {number} of {file} holds a zero byte. If the file is text, pass "
                            "its encoding, such as encoding='utf-16-le' or encoding='utf-16-be'."
                        )
                    yield line.removeprefix("\ufeff")  # also where marked files were joined
            except UnicodeError as error:
                what = "bytes"
                if isinstance(error, UnicodeDecodeError):
                    number += error.object.count(b"\n", 0, error.start)
                    what = f"the byte 0x{error.object[error.start]:02x}"
                raise DataError(
                    f"{file} is not {encoding} text: it has {what} near line {number + 1}. Pass "
                    "the encoding that it was saved in, such as encoding='cp1252' for Western "
                    "Windows, or encoding_errors='replace' to give up such characters."
                ) from None


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """Its bytes, unpacked if they begin as gzip, bzip2 or xz do."""
    with as_data_error(), io.BufferedReader(_Stream(file)) as raw:
        start = raw.peek(10)
        opener = next((o for magic, o in _OPENERS.items() if re.match(magic, start)), None)
        stream: IO[bytes] = opener(raw) if opener else raw
        try:
            yield stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"{file} is damaged or cut short: {error}. Copy it again.") from None


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._pieces, self._rest = storage.stream(file.location), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
