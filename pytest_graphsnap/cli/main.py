"""The `graphsnap` command."""

from __future__ import annotations

import errno
import sys
import traceback
from typing import Any

import click

from ..errors import GraphsnapError
from .console import ERROR, complain
from .diff import diff
from .review import accept, reject, review
from .run_commands import compare, log, record
from .show import show


class _Group(click.Group):
    """Ends every failure with 2, where click and Python use 1, which means "a graph changed"."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows click would replace a module's glob, such as "enc*", by file names.
        kwargs["windows_expand_args"] = False
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except GraphsnapError as error:
            complain(str(error))
        except (click.Abort, KeyboardInterrupt):
            complain("interrupted.")
        except BrokenPipeError:
            sys.stdout = None  # Or the flush at exit would fail too.
        except MemoryError:
            complain("out of memory. The largest snapshots need 1 GB; name fewer, or allow more.")
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = "Free some space." if full else "Check the path and its permissions."
            complain(f"{error}. {advice}")
        except Exception:
            traceback.print_exc()
            complain("this is a bug in pytest-graphsnap. Please report it with the lines above.")
        ctx.exit(ERROR)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pytest-graphsnap", message="%(package)s %(version)s")
def main() -> None:
    """Compare, review and draw graph snapshots. Nothing in a snapshot is executed.

    Only `record`, `compare` and `log` run the project's code.

    Exits with 0 if nothing gated changed, 1 if something did, and 2 on an error.
    """


for command in (diff, show, review, accept, reject, record, compare, log):
    main.add_command(command)
