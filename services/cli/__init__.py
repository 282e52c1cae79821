"""The `annalis` command: which commands there are, and how each way of ending becomes an exit status."""

import gc
import io
import os
import signal
import sys

from cyclopts import App, CycloptsError, Parameter

from annalis import AgentError, ErrorCode
from annalis.services.cli import (
    decisions,
    jobs,
    limits,
    listings,
    memories,
    privacy,
    records,
    replaying,
    running,
    serving,
    spending,
    stack,
    status,
    toolkits,
    tracing,
    upkeep,
    web,
)
from annalis.services.cli.output import Exit, complain
from annalis.services.lookups import missed_in_default

app = App(
    name="annalis",
    help="Run agents on an event log, decide what they wait for, and read what they did.",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    print_error=False,
    exit_on_error=False,
)
approvals = App(
    name="approvals", help="List and decide the calls that wait for approval.", default_command=decisions.list_approvals
)
approvals.command(decisions.list_approvals, name="list")
approvals.command(decisions.approve)
approvals.command(decisions.deny)
app.command(approvals)
costs = App(name="costs", default_command=spending.costs)
costs.command(spending.reprice)
costs.command(spending.correct)
app.command(costs)
budgets = App(name="budgets", help="List, set and remove stored limits.", default_command=limits.list_budgets)
budgets.command(limits.list_budgets, name="list")
budgets.command(limits.set_budget, name="set")
budgets.command(limits.remove)
app.command(budgets)
app.command(jobs.commands)
app.command(memories.commands)
for command in (
    *(running.demo, running.run, running.chat, running.resume),
    *(
        serving.worker,
        serving.projector,
        decisions.submit,
        decisions.release,
        decisions.restored,
        decisions.steer,
        decisions.signal,
        decisions.cancel,
        decisions.reconcile,
    ),
    *(listings.sessions, listings.runs, listings.events, replaying.replay, tracing.trace),
    *(records.fork, records.verify, records.checkpoint, records.export, records.import_),
    *(privacy.erase, privacy.prune, privacy.rotate_key),
    *(upkeep.rebuild, upkeep.relay),
    *(web.serve, web.token, stack.up, status.status, toolkits.toolkits),
):
    app.command(command)


def main() -> int:
    gc.freeze()  # Searching all that was imported for garbage at exit would be a third of a short command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        ending = app(_command_first(sys.argv[1:]))
        sys.stdout.flush()
    except CycloptsError as error:
        complain(str(error))
        return Exit.USAGE
    except AgentError as error:
        named = any(word.partition("=")[0] == "--tenant" for word in sys.argv)
        complain(error.message + " Name another with --tenant." * (missed_in_default(error) and not named))
        return Exit.USAGE if error.code == ErrorCode.INVALID_INPUT else Exit.FAILED
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        complain(str(error))
        return Exit.FAILED
    return ending or Exit.DONE


def _command_first(tokens: list[str]) -> list[str]:
    """Move the options that every command takes from before its name to behind it."""
    count = 0
    while count < len(tokens) and tokens[count].partition("=")[0] in ("--store", "--nats", "--tenant"):
        count += 1 if "=" in tokens[count] else 2
    names, _, rest = app.parse_commands(tokens[count:])
    return [*names, *tokens[:count], *rest]
