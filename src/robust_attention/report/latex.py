"""A report as a LaTeX document whose booktabs tables can be pasted into a paper."""

from collections.abc import Iterator, Sequence

from robust_attention.report.document import Report, Table, Text

_COLUMNS_PER_TABLE = 4
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,tabularx}
\begin{document}
\raggedright"""

_SYMBOLS = {
    **{char: "\\" + char for char in "&%$#_{}"},
    # After \\ or a rule, these would be read as its argument.
    **{char: "{" + char + "}" for char in "[]*("},
    **{char: rf"\texttt{{\char{ord(char)}}}" for char in '"`~^'},
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "-": "-{}",
    "/": r"/\allowbreak{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "↓": r"$\downarrow$",
    "†": r"$\dagger$",
    "–": "--",
}
_ACCENTED = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿ"


def escape(text: str) -> str:
    """What pdfLaTeX has no letter for is written as its code point."""

    def spell(char: str) -> str:
        printable = " " <= char <= "~" or char in _ACCENTED
        return _SYMBOLS.get(char, char if printable else f"{{[}}U+{ord(char):04X}{{]}}")

    return "".join(map(spell, " ".join(text.split())))


def as_latex(report: Report) -> str:
    lines = [_PREAMBLE]
    for table in (table for comparison in report.comparisons for table in report.tables(comparison)):
        lines += [rf"\subsection*{{{escape(table.title)}}}", *_tabulars(table)]
    for heading, texts in report.notes().items():
        items = (rf"\item {escape(text)}" for text in texts)
        lines += [rf"\subsection*{{{heading}}}", r"\begin{itemize}", *items, r"\end{itemize}"]
    return "\n".join([*lines, r"\end{document}", ""])


def _tabulars(table: Table) -> Iterator[str]:
    """A wide table is cut into several that each fit a page."""
    for start in range(1, len(table.head), _COLUMNS_PER_TABLE):
        columns = [0, *range(start, min(start + _COLUMNS_PER_TABLE, len(table.head)))]
        layout = r">{\raggedright\arraybackslash}X" + r">{\raggedleft\arraybackslash}X" * (len(columns) - 1)
        yield rf"\begin{{tabularx}}{{\linewidth}}{{{layout}}}"
        yield r"\toprule"
        yield _line([Text(table.head[column]) for column in columns])
        yield r"\midrule"
        yield from (_line([row[column] for column in columns]) for row in table.rows)
        yield r"\bottomrule"
        yield "\\end{tabularx}\n\n\\bigskip"


def _line(cells: Sequence[Text]) -> str:
    return " & ".join(rf"\textbf{{{escape(text)}}}" if bold else escape(text) for text, bold in cells) + r" \\"
