"""Writes a report as LaTeX: the plain one as a whole document, and a table file's as floats for `\\input`."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from robust_attention.report.document import CellText, Heading, Report, TextRow, TextTable

_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,tabularx}
\begin{document}
\raggedright"""
_COLUMNS_PER_TABLE = 4  # of the whole document
# Widths in points, at the size \small of a 10 pt article.
_COLUMN_WIDTH, _PAGE_WIDTH, _CHARACTER_WIDTH, _GAP = 225, 465, 4.5, 8
_SIZES = {"small": 1.0, "footnotesize": 0.92, "scriptsize": 0.86}
_MOST_SHRINKING = 1.15  # A wider table is cut in parts.
# Other page sizes are left to LaTeX.
_SHRINK_TO_FIT = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"

_MATH_NAMES = "uparrow rightarrow leftarrow infty leq geq approx ell neq cdot surd surd times mu epsilon".split()  # noqa: SIM905
_GREEK_NAMES = (  # noqa: SIM905
    "alpha beta gamma delta varepsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega "
    "Gamma Delta Theta Lambda Pi Sigma Phi Psi Omega"
).split()
_SYMBOLS = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: rf"\texttt{{\char{ord(char)}}}" for char in '"`~^'},
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "↓": r"$\downarrow$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "§": r"\S{}",
    "–": "--{}",
    "—": "---{}",
    "−": "$-$",
    "…": r"\ldots{}",
    "’": "'",
    "‘": "`",
    "“": "``",
    "”": "''",
    "°": r"$^\circ$",
    **{char: rf"$\{name}$" for char, name in zip("↑→←∞≤≥≈ℓ≠·√✓✗µϵ", _MATH_NAMES, strict=True)},
    **{char: rf"$\{name}$" for char, name in zip("αβγδεζηθκλμνξπρστφχψωΓΔΘΛΠΣΦΨΩ", _GREEK_NAMES, strict=True)},
    **{char: f"$_{digit}$" for digit, char in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{char: f"$^{digit}$" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    "⁻": "$^-$",
    "‖": r"$\|$",
}
_ACCENTED = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿĆćČčĚěĞğİıŁłŃńŇňŐőŒœŘřŚśŞşŠšŮůŰűŹźŻżŽž"


def as_latex(report: Report) -> str:
    if not report.is_plain:
        return "\n".join(latex_floats(report))
    lines = [_PREAMBLE]
    for table in report.text_tables():
        lines += [rf"\subsection*{{{escape(table.title)}}}", *_page_wide_tabulars(table)]
    for heading, texts in report.sections.items():
        items = (rf"\item {_breakable(text)}" for text in texts)
        lines += [rf"\subsection*{{{heading}}}", r"\begin{itemize}", *items, r"\end{itemize}"]
    return "\n".join([*lines, r"\end{document}", ""])


def latex_floats(report: Report) -> list[str]:
    """The scores, and perhaps the differences. They need only `booktabs`. Comments say where the numbers come from."""
    spec = report.tables[0].spec
    floats = [list(_bare(table) if spec.bare else _float(table, spec.wide)) for table in report.text_tables()]
    for heading, texts in report.sections.items():
        if heading != "Not in this table":
            floats[0] += [_comment(heading, text) for text in texts]
    return ["\n".join(lines) + "\n" for lines in floats]


def _comment(heading: str, text: str) -> str:
    return f"% {heading}: {' '.join(text.split())}".encode("ascii", "backslashreplace").decode()


def _bare(table: TextTable) -> Iterator[str]:
    """The notes follow as comments, for the caption that the user writes."""
    yield from _tabular(table)
    yield from (_comment("Note", escape(note)) for note in table.notes)


def _page_wide_tabulars(table: TextTable) -> Iterator[str]:
    """Their cells wrap, and a few columns fill a page."""
    for start in range(0, len(table.names), _COLUMNS_PER_TABLE):
        part = table.with_columns(range(len(table.names))[start : start + _COLUMNS_PER_TABLE])
        layout = r">{\raggedright\arraybackslash}X" + r">{\raggedleft\arraybackslash}X" * len(part.names)
        head, *rows = (_line(_breakable(first.text), cells, _breakable) for first, *cells in part.lines())
        yield from [rf"\begin{{tabularx}}{{\linewidth}}{{{layout}}}", r"\toprule", head, r"\midrule"]
        yield from [*rows, r"\bottomrule", r"\end{tabularx}", "", r"\bigskip"]


def _float(table: TextTable, wide: bool | None) -> Iterator[str]:
    """A table that is too wide for one column spans both, and one that is too wide for the page is cut in parts."""
    if wide is None:
        wide = _width(table, "footnotesize") > _COLUMN_WIDTH
    kind, room = ("table*", _PAGE_WIDTH) if wide else ("table", _COLUMN_WIDTH)
    size = next((name for name in _SIZES if _width(table, name) <= room), None)
    if size is None and _width(table, "scriptsize") <= _MOST_SHRINKING * room:
        size = "scriptsize"
    yield rf"\begin{{{kind}}}[t]"
    yield r"\centering"
    if table.title or table.title_latex or table.label:  # A label refers to its caption's number.
        yield rf"\caption{{{table.title_latex or escape(table.title)}}}"
    if table.label:
        yield rf"\label{{{table.label}}}"
    yield rf"\smallskip\{size or 'footnotesize'}"
    yield r"\setlength{\tabcolsep}{4pt}"
    for part in [table] if size else _parts(table):
        yield "\\sbox0{%\n" + "\n".join(_tabular(part)) + "}"
        yield _SHRINK_TO_FIT
        yield r"\usebox0\par\smallskip"
    if table.notes:
        yield rf"{{\footnotesize {escape(' '.join(table.notes))}\par}}"
    yield rf"\end{{{kind}}}"


def _tabular(table: TextTable) -> Iterator[str]:
    yield rf"\begin{{tabular}}{{l{'r' * len(table.names)}}}"
    yield r"\toprule"
    if any(group.text for group in table.groups):
        heads, rules, first = [""], [], 2
        for group, places in _column_groups(table):
            heads.append(rf"\multicolumn{{{len(places)}}}{{c}}{{{_heading(group)}}}")
            if group.text:
                rules.append(rf"\cmidrule(lr){{{first}-{first + len(places) - 1}}}")
            first += len(places)
        yield " & ".join(heads) + r" \\"
        yield " ".join(rules)
    yield " & ".join([escape(table.corner), *map(_heading, table.names)]) + r" \\"
    for heading, rows in groupby(table.rows, _row_heading):
        for place, row in enumerate(rows):
            if place == 0 or row.rule:
                yield r"\midrule"
            if place == 0 and heading:
                yield rf"\multicolumn{{{len(table.names) + 1}}}{{l}}{{\emph{{{escape(heading)}}}}} \\"
            source = rf"\textsuperscript{{{row.source}}}" if row.source else ""
            cite = rf"~\cite{{{row.cite}}}" if row.cite else ""
            yield _line(_heading(Heading(row.name, row.latex)) + source + cite, row.cells, escape)
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _row_heading(row: TextRow) -> str:
    return ": ".join(filter(None, ["Quoted" if row.source else "", row.group]))


def _heading(heading: Heading) -> str:
    return f"{{{heading.latex}}}" if heading.latex else escape(heading.text)


def _line(first: str, cells: Sequence[CellText], spell: Callable[[str], str]) -> str:
    def emphasised(cell: CellText) -> str:
        command = "textbf" if cell.bold else "underline" if cell.underlined else None
        text = rf"\{command}{{{spell(cell.text)}}}" if command else spell(cell.text)
        return rf"{text} \phantom{{{cell.padding.strip()}}}" if cell.padding else text

    return " & ".join([first, *map(emphasised, cells)]) + r" \\"


def _column_groups(table: TextTable) -> list[tuple[Heading, list[int]]]:
    """Each heading, with the places of the neighbouring columns under it. One of them may give it in LaTeX."""
    found = [list(members) for _, members in groupby(range(len(table.names)), lambda place: table.groups[place].text)]
    return [(max(table.groups[place] for place in places), places) for places in found]


def _parts(table: TextTable) -> list[TextTable]:
    """Parts that each fit a page. A group stays whole if it fits."""

    def fits(places: list[int]) -> bool:
        return _width(table.with_columns(places), "footnotesize") <= _PAGE_WIDTH

    parts: list[list[int]] = [[]]
    for group, places in _column_groups(table):
        for block in [places] if group.text and fits(places) else [[place] for place in places]:
            if parts[-1] and not fits(parts[-1] + block):
                parts.append([])
            parts[-1] += block
    return [table.with_columns(places) for places in parts]


def _width(table: TextTable, size: str) -> float:
    """An estimate, in points."""
    lines = [
        [table.corner, *(name.text for name in table.names)],
        *([row.name, *(cell.text for cell in row.cells)] for row in table.rows),
    ]
    digits, *lengths = (max(map(_length, texts)) for texts in zip(*lines, strict=True))
    for group, places in _column_groups(table):
        digits += max(sum(lengths[place] for place in places), _length(group.text))
    return digits * _CHARACTER_WIDTH * _SIZES[size] + _GAP * (1 + len(lengths))


def _length(text: str) -> float:
    """In widths of a digit."""
    return sum(1.55 if char.isupper() or char in "±=+−" else 0.65 if char in " .,()il" else 1 for char in text)


def escape(text: str) -> str:
    """What pdfLaTeX has no letter for is written as its code point."""

    def spell(char: str) -> str:
        printable = " " <= char <= "~" or char in _ACCENTED
        return _SYMBOLS.get(char, char if printable else f"[U+{ord(char):04X}]")

    # Two hyphens would become a dash.
    parts = ("".join(map(spell, part)) for part in re.split(r"(?<=-)(?=-)", " ".join(text.split())))
    escaped = "{}".join(parts)
    # After \\, a rule or \item, these would be read as its argument.
    return "{}" + escaped if escaped.startswith(("[", "*", "(")) else escaped


def _breakable(text: str) -> str:
    """A long path or `key=value` may be broken across lines."""
    return r"\allowbreak{}".join(map(escape, re.split(r"(?<=[a-z][/.=_])(?=\w\w)", text)))
