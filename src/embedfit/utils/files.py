"""File utilities: input size limits, decoding and decompression, stored paths, atomic writes and CSV output."""

import codecs
import csv
import gzip
import hashlib
import io
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from embedfit.utils.errors import EmbedfitError, InputError, ResourceError, summarize_error

PathLike = str | os.PathLike[str]

MAX_CHARACTERS = 20_000_000
"""The maximum length of one text."""
SAMPLE_BYTES = 2**20
"""The size of the prefix from which the encoding of a streamed file is detected."""
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251", "cp932", "cp949", "gb18030")
PARTIAL_SUFFIX = ".partial"
"""The suffix of the temporary path of an atomic write."""

_MIN_DECOMPRESSED_LIMIT = 256 * 2**20  # an archive may expand to this size at any compression ratio
_MAX_COMPRESSION_RATIO = 100  # real text compresses by a factor of 3 to 20
_STREAM_DIRECTORIES = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


# Size limits


def check_text_length(text: str, location: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{location}: {len(text):,} characters, but a text's limit is {MAX_CHARACTERS:,}. Split it.")


def _get_max_decompressed_size(compressed_size: int) -> int:
    return max(_MIN_DECOMPRESSED_LIMIT, _MAX_COMPRESSION_RATIO * compressed_size)


def _check_decompressed_size(name: str, compressed_size: int, decompressed_size: int) -> None:
    if decompressed_size > _get_max_decompressed_size(compressed_size):
        raise InputError(
            f"{name} expands past the limit for an archive, which is {_MAX_COMPRESSION_RATIO} times its size or "
            f"{_MIN_DECOMPRESSED_LIMIT // 2**20} MB, whichever is larger. If you trust it, extract it first."
        )


# Reading


def detect_encoding(data: bytes) -> str:
    """Return the likeliest of `ENCODINGS`. ASCII is read as UTF-8, because `data` may be only the start of a file."""
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=("ascii", *ENCODINGS))["encoding"]
    return "utf-8" if encoding in (None, "ascii") else encoding.lower()


def decode_lines(data: bytes, name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of `data` with their line endings. Error messages call the data `name`."""
    with _open_decoded(io.BytesIO(data), name, encoding or detect_encoding(data)) as text_file:
        yield from text_file


def read_sample(path: Path) -> bytes:
    """Return the first `SAMPLE_BYTES` of a file, decompressed if its name ends in .gz."""
    with _open_decompressed(path) as (file, _):
        sample: bytes = file.read(SAMPLE_BYTES)
        return sample


def stream_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of a file, decompressed if its name ends in .gz, without loading it into memory."""
    max_line_length = _get_max_decompressed_size(SAMPLE_BYTES)
    with _open_decompressed(path) as (file, raw_file), _open_decoded(file, str(path), encoding) as text_file:
        for line in iter(partial(text_file.readline, max_line_length), ""):
            _check_decompressed_size(str(path), raw_file.tell(), file.tell())
            yield line


def read_bytes(source: Traversable) -> bytes:
    """Return the contents of a file or of a zip archive's member, decompressed if its name ends in .gz."""
    try:
        data = source.read_bytes()
        if not source.name.lower().endswith(".gz"):
            return data
        decompressed = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_get_max_decompressed_size(len(data)) + 1)
    except FileNotFoundError:
        raise InputError(f"No file {source}. Check the path.") from None
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {source}: {summarize_error(error)}.") from None
    _check_decompressed_size(str(source), len(data), len(decompressed))
    return decompressed


def open_zip(file: Path | io.BytesIO, name: str) -> zipfile.Path:
    """Return the root of a zip archive, whose members can be read without extracting them."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise InputError(f"{name} is damaged, or its format does not match its file extension.") from None
    compressed_size = file.stat().st_size if isinstance(file, Path) else file.getbuffer().nbytes
    _check_decompressed_size(name, compressed_size, sum(member.file_size for member in archive.infolist()))
    return zipfile.Path(archive)


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _open_decompressed(path: Path) -> Iterator[tuple[Any, BinaryIO]]:
    """Yield the decompressed file and the underlying file. They are the same unless the name ends in .gz."""
    is_gzip = path.suffix.lower() == ".gz"
    with path.open("rb") as raw_file, gzip.open(raw_file) if is_gzip else raw_file as file:
        try:
            yield file, raw_file
        except (EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {path}: {summarize_error(error)}.") from None


@contextmanager
def _open_decoded(file: Any, name: str, encoding: str) -> Iterator[TextIO]:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding  # skips a byte order mark
        text_file = io.TextIOWrapper(file, codec, newline="")
    except LookupError:
        raise InputError(f"--encoding cannot be {encoding!r}. Use a name such as utf-8 or cp1250.") from None
    try:
        yield text_file
    except UnicodeError:
        raise InputError(f"{name} is not text in {encoding}. Set --encoding, or save the file as UTF-8.") from None


# Paths in stored files


def to_relative_path(path: PathLike, start: PathLike) -> str:
    """Return `path` relative to `start`, with symbolic links resolved. Across Windows drives, it stays absolute."""
    target = Path(path).expanduser().resolve()
    try:
        return Path(os.path.relpath(target, Path(start).resolve())).as_posix()
    except ValueError:
        return target.as_posix()


def to_portable_path(path: PathLike, start: PathLike) -> str:
    """Return `path` relative to `start`, or only its last component if that would reveal a full path or user name."""
    target = Path(path).expanduser().resolve()
    origin = Path(start).resolve()
    ancestors_below_root = [origin, *origin.parents][:-1]
    has_common_ancestor = any(target.is_relative_to(ancestor) for ancestor in ancestors_below_root)
    relative_path = Path(to_relative_path(target, origin))
    user_name_pattern = rf"(?<![^\W_]){re.escape(Path.home().name)}(?![^\W_])"
    contains_user_name = re.search(user_name_pattern, str(relative_path.parent))
    if has_common_ancestor and not relative_path.is_absolute() and not contains_user_name:
        return relative_path.as_posix()
    return target.name


def resolve_stored_path(start: Path, relative_path: str) -> Path | None:
    """Invert `to_relative_path`. Return None if the path does not exist.

    Format 1 wrote `..` without resolving symbolic links, so the unresolved `start` is tried too.
    """
    for directory in (start.resolve(), start.absolute()):
        candidate = Path(os.path.normpath(directory / relative_path))
        if candidate.exists():
            return candidate
    return None


def resolve_reference(start: Path, reference: str) -> str:
    """Resolve a stored reference to data or a model, or each component of `BASE+ADAPTER`, relative to `start`.

    A component that is not an existing path, such as a Hub id, is unchanged.
    """
    components = [reference] if resolve_stored_path(start, reference) else reference.split("+")
    return "+".join(str(resolve_stored_path(start, component) or component) for component in components)


def redact_path(path: str) -> str:
    """Return a relative `path` inside the working directory unchanged, and any other as a portable path."""
    expanded_path = Path(path).expanduser()
    if expanded_path.is_absolute() or ".." in expanded_path.parts:
        return to_portable_path(path, ".")
    return path


# Writing


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, which replaces `target` when the context exits normally.

    A file keeps the permissions of the file that it replaces. A directory can replace only an empty directory.
    """
    temporary_path = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_path(temporary_path)
        try:
            mode = target.stat().st_mode if target.is_file() else _probe_default_file_mode(temporary_path)
            yield temporary_path
            written_paths = temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]
            for path in written_paths:
                if path.is_file():
                    _finalize_file(path, mode)
            if temporary_path.is_dir() and target.exists():
                target.rmdir()
            temporary_path.replace(target)
        finally:
            remove_path(temporary_path)


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    """Convert a file system error, such as a full disk, to a `ResourceError` that names `target`."""
    try:
        yield
    except (EmbedfitError, BrokenPipeError):
        raise
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and wrap operating system errors in other exception types.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise ResourceError(f"Cannot write {target}: {cause}. Fix this and run the same command again.") from None


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a file descriptor such as /dev/stdout, which cannot be replaced."""
    return path.absolute().parent in _STREAM_DIRECTORIES or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing. A stream is appended to; a file or a symbolic link's target is replaced atomically."""
    if is_stream(path):
        with translate_write_errors(path), path.open("ab") as file:
            yield file
    else:
        target = path.resolve() if path.is_symlink() else path
        with write_atomically(target) as temporary_path, temporary_path.open("wb") as file:
            yield file


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_empty_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is empty or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already contains files, which are never overwritten. Choose another --out.")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with open_output(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def _probe_default_file_mode(unused_path: Path) -> int:
    """Return the mode of a newly created file. Reading the umask would require setting it for all threads."""
    unused_path.touch()
    mode = unused_path.stat().st_mode
    unused_path.unlink()
    return mode


def _finalize_file(path: Path, mode: int) -> None:
    """Flush a file to disk and set its mode."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    if path.stat().st_mode != mode:  # safetensors creates files that only their owner can read
        path.chmod(mode)


# CSV output


def escape_csv_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet could evaluate as a formula."""
    if isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell


def unescape_csv_formula(cell: object) -> object:
    """Invert `escape_csv_formula`."""
    if isinstance(cell, str) and cell and escape_csv_formula(cell[1:]) == cell:
        return cell[1:]
    return cell


def write_csv(path: Path, rows: Iterable[Sequence[object]], encoding: str = "utf-8") -> None:
    with open_output(path) as file, io.TextIOWrapper(file, encoding, newline="") as text_file:
        write_rows(text_file, rows)


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write CSV rows. Every string is quoted, so that a reader that uses another delimiter cannot split it."""
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(escape_csv_formula, row) for row in rows)
