"""The rows of a CSV or JSON Lines file, however it was saved.

It may be UTF-8 or UTF-16, and a CSV may use commas, semicolons, tabs or ``|``. In a tab-separated file a quote is text
unless a pair encloses the whole cell. A title above the header, and lines that start with ``#`` or ``//``, are passed
over; among a CSV's rows such a comment must hold no delimiter, since an id may start with ``#``.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from speech.audio import DataError

#: The line on which a row begins, and its cells as pairs of a column's name and a value.
Row = tuple[int, list[tuple[str, Any]]]

# How an object or a list of them begins. A title such as "[draft] My corpus" does not.
_JSON = re.compile(r'\s*(\{|\[\s*($|[\[\]{"]))')
# A first row that has lost its start must not pass for a title.
_PART_OF_JSON = re.compile(r'[{}]|"\s*:')
_QUOTED = re.compile(r'"([^"]|"")*"')


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> list[Row] | None:
    """The rows that are not blank, or ``None`` if there is neither a JSON object nor a header.

    The first line that is one of those tells the format. What stands above it, such as a title, is passed over.
    """
    # Files that were joined may each have begun with a byte-order mark.
    lines = [line.lstrip("\ufeff") for line in io.StringIO(_decoded(path))]
    # A comment that names the columns is the header only if nothing else is, as in a file that NumPy wrote.
    for number, line in sorted(enumerate(lines), key=lambda each: _is_comment(each[1])):
        if _JSON.match(line):
            return list(_json_rows(path, lines, number))
        for delimiter in ",;\t|":
            header = [cell.strip().strip('"') for cell in line.split(delimiter)]
            if is_header(header):
                return list(_csv_rows(path, lines[number:], number, delimiter))
    return None


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//", "```"))  # The last is a fence, pasted from Markdown.


def _decoded(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise DataError(f"Cannot read the manifest {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, row {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV or JSON Lines, in UTF-8.")
    return re.sub(r"\r*\n|\r", "\n", text)


def _json_rows(path: Path, lines: list[str], first: int) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, lines), 1):
        is_title = number <= first and not _PART_OF_JSON.search(line)
        if line and not (is_title or _is_comment(line)):
            try:
                # A number stays as it was written, and NaN, which is how pandas marks a gap, is no transcript.
                row = json.loads(line, object_pairs_hook=tuple, parse_float=str, parse_constant=lambda _: None)
            except (ValueError, RecursionError) as error:
                row = error
            if not isinstance(row, tuple):
                raise DataError(
                    f"{path}, row {number}: this is not a JSON object{_flaw(line, row)}. Write one whole object a line."
                )
            yield number, list(row)


def _flaw(line: str, outcome: object) -> str:
    if line.startswith("["):
        return ", but a list"
    if isinstance(outcome, json.JSONDecodeError):
        return f" ({outcome.msg.removesuffix(' at')} at character {outcome.colno})"
    return ""


def _with_text_quotes_escaped(lines: list[str]) -> list[str]:
    """A TSV such as Common Voice's has no quoting: a quote in it is text, even at the start of a cell.

    That reading holds if each line has as many tabs as the header. Only quotes round a whole cell are then syntax.
    """
    rows = [line for line in lines if line.strip() and ("\t" in line or not _is_comment(line))]
    if any(row.count("\t") != lines[0].count("\t") for row in rows):
        return lines

    def escaped(cell: str) -> str:
        return cell if '"' not in cell or _QUOTED.fullmatch(cell) else '"{}"'.format(cell.replace('"', '""'))

    return ["\t".join(escaped(cell.strip()) for cell in line.split("\t")) + "\n" for line in lines]


def _csv_rows(path: Path, lines: list[str], offset: int, delimiter: str) -> Iterator[Row]:
    if delimiter == "\t":
        lines = _with_text_quotes_escaped(lines)
    # Blanks after a closing quote would be an error to the strict reader, which alone notices an open quote.
    padding = re.compile(rf'" +(?=[{delimiter}\n]|$)(?=(?:[^"]*"[^"]*")*[^"]*$)')
    reader = csv.reader(
        (padding.sub('"', line) for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header: list[str] = []
    while True:
        number = offset + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise DataError(f'{path}, row {number}: {error}. Close each quote, and write " inside one as "".') from None
        if not header:
            header = cells
        elif any(cells) and cells != header:
            if _is_comment(cells[0]) and not any(cells[1:]):  # With more cells it may be a row, whose id is "#1".
                continue
            named = max(index for index, name in enumerate(header, 1) if name)
            if any(cells[named:]):
                raise DataError(
                    f"{path}, row {number}: there are more cells than the header's {named}. "
                    f"Put quotes round a value that holds {delimiter!r}."
                )
            yield number, list(zip(header, cells, strict=False))
