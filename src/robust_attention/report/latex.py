"""Text as LaTeX, and the whole report as a document."""

import re
from collections.abc import Iterator, Sequence

from robust_attention.report.document import Report
from robust_attention.report.tables import Table, Text

_COLUMNS_PER_TABLE = 4
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,tabularx}
\begin{document}
\raggedright"""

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


def as_latex(report: Report) -> str:
    lines = [_PREAMBLE]
    for table in (table for comparison in report.comparisons for table in report.tables(comparison)):
        lines += [rf"\subsection*{{{escape(table.title)}}}", *_tabulars(table)]
    for heading, texts in report.notes().items():
        items = (rf"\item {_breakable(text)}" for text in texts)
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
    texts = (rf"\textbf{{{_breakable(text)}}}" if bold else _breakable(text) for text, bold in cells)
    return " & ".join(texts) + r" \\"
