"""Format tables for a terminal, Markdown and LaTeX, escaping user-provided text."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from prettytable import PrettyTable, TableStyle

from cowa_plugin.errors import escape_control_characters

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # After \\, these would be its arguments.
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "→": r"$\rightarrow$",
        "±": r"$\pm$",
    }
)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    text_column_count: int = 1
    """The number of leading columns that are left-aligned."""
    bold_cells: Collection[tuple[int, int]] = ()
    """The (row, column) indices of bold cells, in formats that support them."""
    separator_rows: Collection[int] = ()
    """The indices of rows with a horizontal line above them, in formats that support it."""

    def format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Return the escaped rows. `bold_template` contains `%s` for the text of a bold cell."""
        return [
            [
                bold_template % escape(cell) if (row_index, column_index) in self.bold_cells else escape(cell)
                for column_index, cell in enumerate(row)
            ]
            for row_index, row in enumerate(self.rows)
        ]


def format_score(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _format_pipe_table(table: Table, escape: Callable[[str], str], bullet: str, bold_template: str) -> str:
    pretty_table = PrettyTable(list(map(escape, table.header)), align="r")
    pretty_table.set_style(TableStyle.MARKDOWN)
    for name in pretty_table.field_names[: table.text_column_count]:
        pretty_table.align[name] = "l"
    pretty_table.add_rows(table.format_cells(escape, bold_template))
    notes = "\n".join(bullet + escape(note) for note in table.notes)
    return "\n\n".join(
        filter(None, [escape(table.title), pretty_table.get_string() if table.rows else "", notes])
    )


def format_terminal(tables: Iterable[Table]) -> str:
    return "\n\n".join(
        filter(None, (_format_pipe_table(table, escape_control_characters, "", "%s") for table in tables))
    )


def format_markdown(tables: Iterable[Table]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", escape_control_characters(text))

    return "\n\n".join(f"## {_format_pipe_table(table, escape_text, '- ', '**%s**')}" for table in tables)


def format_latex(tables: Iterable[Table]) -> str:
    preamble_note = r"% Needs \usepackage{booktabs,graphicx}."
    return "\n\n".join([preamble_note, *(_format_latex_table(table) for table in tables if table.rows)])


def _format_latex_table(table: Table) -> str:
    def escape_text(text: str) -> str:
        return escape_control_characters(text).translate(_LATEX_ESCAPES).replace("--", "-{}-")

    def format_row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    body = []
    for row_index, row in enumerate(table.format_cells(escape_text, r"\textbf{%s}")):
        if row_index in table.separator_rows:
            body.append(r"\midrule")
        body.append(format_row(row))
    alignment = "l" * table.text_column_count + "r" * (len(table.header) - table.text_column_count)
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape_text(table.title)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", format_row(map(escape_text, table.header)), r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        *(rf"\par\smallskip{{\footnotesize {escape_text(note)}}}" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines)


def format_skipped_images(skipped_images: Mapping[str, str]) -> list[str]:
    return [
        escape_control_characters(f"skipped: {path} ({reason})") for path, reason in skipped_images.items()
    ]
