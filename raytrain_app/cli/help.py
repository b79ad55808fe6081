"""The layout of a command's `--help`."""

from typing import TYPE_CHECKING

from typer.core import TyperArgument, TyperCommand

if TYPE_CHECKING:  # typer has no public names for the types in its own methods' signatures
    from typer._click import Context, HelpFormatter


class PlainHelpCommand(TyperCommand):
    """Shows each argument as its metavar alone.

    typer would add brackets and a Python type, as in `[[KEY=VALUE]...]...` and `<list[str]>`.
    """

    def collect_usage_pieces(self, ctx: "Context") -> list[str]:
        return ["[OPTIONS]", *(str(argument.metavar) for argument in self._arguments())]

    def format_options(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        arguments = [(str(argument.metavar), argument.help or "") for argument in self._arguments()]
        with formatter.section("Arguments"):
            formatter.write_dl(arguments)
        options = [param for param in self.get_params(ctx) if not isinstance(param, TyperArgument)]
        records = [option.get_help_record(ctx) for option in options]
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])

    def _arguments(self) -> list[TyperArgument]:
        return [param for param in self.params if isinstance(param, TyperArgument)]
