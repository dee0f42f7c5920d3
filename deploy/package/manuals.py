#!/usr/bin/env python3
"""Makes the man pages and the shells' completions from the programs' own --help."""

import argparse
import re
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

# CLI11 begins each description in this column, on the next line if the names reach it.
DESCRIPTION_COLUMN = 30
# Both shells take names from the JSON of `jobs`, but for those that it escapes. A frozen daemon costs two seconds.
JOB_NAMES = r"""timeout 2 {} jobs --json 2>/dev/null | sed -n 's/^ *"job": "\([^"\\]*\)",*$/\1/p' | sort -u"""

CLI_SECTIONS = {
    "EXIT STATUS": "0 when done, 1 on a failure, 2 on wrong usage. `run` passes on its command's.",
    "ENVIRONMENT": "A job is traced if CUDA_INJECTION64_PATH is the path of lib/ndtrace/libagent.so. NDTRACE_JOB names "
    "it. share/doc/ndtrace/docs/commands.md lists every variable.",
    "SEE ALSO": "ndtraced(8), and the manual in share/doc/ndtrace under the installation's prefix.",
}
DAEMON_SECTIONS = {
    "FILES": "The systemd unit gives it /etc/ndtrace/ndtraced.conf, which has the options by their long names.",
    "SIGNALS": "SIGTERM and SIGINT stop it cleanly. Jobs run on, and the next daemon resumes their recordings.",
    "EXIT STATUS": "0 after a clean stop, 1 on a failure, 2 on a wrong option.",
    "SEE ALSO": "ndtrace-cli(1), and the manual in share/doc/ndtrace under the installation's prefix.",
}


@dataclass
class Argument:
    names: list[str]
    value: str  # Empty if it takes none.
    text: str

    @property
    def is_option(self) -> bool:
        return self.names[0].startswith("-")

    @property
    def choices(self) -> list[str]:
        return self.value.split("|") if "|" in self.value else []

    @property
    def label(self) -> str:
        return f"{', '.join(self.names)} {self.value}".strip() if self.is_option else self.names[0].upper()


@dataclass
class Command:
    name: str
    summary: str
    footer: str = ""
    examples: list[str] = field(default_factory=list)  # Lines of a shell script.
    arguments: list[Argument] = field(default_factory=list)
    subcommands: list["Command"] = field(default_factory=list)

    @property
    def options(self) -> list[Argument]:
        return [each for each in self.arguments if each.is_option]

    @property
    def usage(self) -> str:
        return " ".join([self.name, "[OPTIONS]", *(each.label for each in self.arguments if not each.is_option)])


def parse_argument(head: str, text: str) -> Argument:
    """`head` is such as "--small-job INT:INT in [1 - 9]=64 (Env:NAME) Excludes: --steps"."""
    names, _, rest = head.partition(" ")
    kind = re.match(r"(?!REQUIRED)[A-Z]+\b|[a-z]+(\|[a-z]+)+", rest)
    patterns = {
        r"=(\S+)": "Default: {}",
        r"\(Env:(\w+)\)": "Variable: {}",
        r"Needs:((?: --\S+)+)": "Needs{}",
        r"Excludes:((?: --\S+)+)": "Not with{}",
        r"(REQUIRED)": "Required",
    }
    # CLI11 lists these in the order of their addresses, which may change from run to run.
    notes = [
        form.format(" " + ", ".join(sorted(found[1].split())) if found[1].startswith(" ") else found[1])
        for pattern, form in patterns.items()
        if (found := re.search(pattern, rest))
    ]
    value = "" if not kind else "N" if "INT" in kind[0] else "VALUE" if kind[0] == "TEXT" else kind[0]
    return Argument(names.split(","), value, ". ".join([text, *notes]))


def split_entries(lines: list[str]) -> list[tuple[str, str]]:
    entries: list[tuple[str, str]] = []
    for line in lines:
        if line.startswith(" " * DESCRIPTION_COLUMN):
            head, text = entries.pop()
            entries.append((head, f"{text} {line.strip()}".strip()))
        else:
            entries.append((line, ""))
    return [
        (head.strip(), text) if text else (head[:DESCRIPTION_COLUMN].strip(), head[DESCRIPTION_COLUMN:].strip())
        for head, text in entries
    ]


def ask(program: list[str], *words: str) -> str:
    """`program` is its path, after an emulator's command in a cross build."""
    return subprocess.run([*program, *words], check=True, capture_output=True, text=True).stdout


def read_command(program: list[str], *words: str) -> Command:
    opening, *blocks = ask(program, *words, "--help").strip().split("\n\n")
    command = Command(words[-1] if words else Path(program[-1]).name, opening.splitlines()[0].rstrip("."))
    for block in blocks:
        title, *lines = block.strip("\n").splitlines()
        if title == "Subcommands:":
            command.subcommands = [read_command(program, name) for name, _ in split_entries(lines)]
        elif title in ("Options:", "Positionals:"):
            command.arguments += [parse_argument(*entry) for entry in split_entries(lines) if "--help" not in entry[0]]
        elif title == "Examples:":
            command.examples = [line.strip() for line in lines]
        else:
            command.footer += block.strip()
    return command


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return r"\&" + re.sub(r"`([^`]*)`", r"\\fB\1\\fP", escaped)


def man_page(program: Command, section: int, version: str, more: dict[str, str]) -> str:
    def describe(command: Command) -> list[str]:
        return [line for each in command.arguments for line in (".TP", roff(f"`{each.label}`"), roff(each.text + "."))]

    def examples(command: Command) -> list[str]:
        return [".IP", ".EX", *(roff(line.replace("`", "")) for line in command.examples), ".EE"]

    lines = [f'.TH {program.name.upper()} {section} "" "ndtrace {version}"', ".nh", ".ad l", ".SH NAME"]
    lines += [f"{program.name} \\- {program.summary[0].lower()}{program.summary[1:]}", ".SH SYNOPSIS"]
    lines += [roff(f"`{program.name}` {'COMMAND ' * bool(program.subcommands)}[OPTIONS]")]
    lines += [".SH OPTIONS", *describe(program)] + [".SH COMMANDS"] * bool(program.subcommands)
    for command in program.subcommands:
        lines += [f".SS {roff(command.usage)}", roff(f"{command.summary}. {command.footer}".strip())]
        lines += [*describe(command), ".PP", "Examples:", *examples(command)]
    lines += [".SH EXAMPLES", *examples(program)]
    for title, text in more.items():
        lines += [f".SH {title}", roff(text)]
    return "\n".join(lines) + "\n"


def bash_completion(cli: Command, daemon: Command) -> str:
    def case(pattern: str, command: Command) -> str:
        names = [name for each in command.options for name in each.names]
        valued = [name for each in command.options if each.value for name in each.names]
        return f"    {pattern}) options='{' '.join(names)} --help' valued='{' '.join(valued)}' ;;\n"

    options = [option for command in (daemon, *cli.subcommands) for option in command.options]
    choices = {each.names[-1]: " ".join(each.choices) for each in options if each.choices}
    values = "".join(f"    {name}) choices='{words}' ;;\n" for name, words in choices.items())

    cases = [case(f"{daemon.name}:*", daemon), *(case(f"*:{each.name}", each) for each in cli.subcommands)]
    return f"""# Completion of {cli.name} and {daemon.name}. Where it offers nothing, bash offers file names.
_ndtrace() {{
  local current=$2 previous=$3 options valued commands='' choices='' word
  COMPREPLY=()
  for word in "${{COMP_WORDS[@]:0:COMP_CWORD}}"; do
    [[ $word != -- ]] || return 0
  done
  case ${{1##*/}}:${{COMP_WORDS[1]}} in
{"".join(cases)}{case("*", cli)}  esac
  [[ ${{1##*/}} == {daemon.name} ]] || ((COMP_CWORD > 1)) || commands='{" ".join(c.name for c in cli.subcommands)}'
  [[ $previous != = ]] || previous=${{COMP_WORDS[COMP_CWORD - 2]}}
  case $previous in
{values}  esac
  if [[ $previous == --job ]]; then
    while IFS= read -r word; do
      printf -v word %q "$word"
      [[ $word != "$current"* ]] || COMPREPLY+=("$word")
    done < <({JOB_NAMES.format('"$1"')})
  elif [[ " $valued " == *" $previous "* ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$current")
  elif [[ $current == -* ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$options" -- "$current")
  else
    mapfile -t COMPREPLY < <(compgen -W "$commands" -- "$current")
  fi
}}
complete -o default -F _ndtrace {cli.name} {daemon.name}
"""


def zsh_completion(cli: Command, daemon: Command) -> str:
    def case(pattern: str, command: Command) -> str:
        specs = ["--help[Print the help]", "*:file:_files"]
        for each in command.options:
            text = re.sub(r"[][\\:]", r"\\\g<0>", each.text.partition(". ")[0])
            offer = f"({' '.join(each.choices)})" if each.choices else " " if each.value == "N" else "_files"
            value = "" if not each.value else f":{each.value}:{'_ndtrace_jobs' if '--job' in each.names else offer}"
            specs += [f"{name}{'=' * (bool(value) and name.startswith('--'))}[{text}]{value}" for name in each.names]
        return f"  {pattern}) _arguments -S {shlex.join(specs)} ;;\n"

    commands = shlex.join(f"{each.name}:{each.summary}" for each in cli.subcommands)
    cases = [case(daemon.name, daemon), *(case(each.name, each) for each in cli.subcommands), case("*", cli)]
    return f"""#compdef {cli.name} {daemon.name}
local command=$service program=${{(Q)words[1]}} dashes=$words[(i)--]
_ndtrace_jobs() {{
  local names=(${{(f)"$({JOB_NAMES.format('$program')})"}})
  compadd "$@" -a names
}}
if [[ $words[2] == run ]] && ((dashes < CURRENT)); then
  shift $dashes words
  ((CURRENT -= dashes))
  _normal
  return
elif [[ $service == {cli.name} ]]; then
  if ((CURRENT > 2)); then
    shift words
    ((CURRENT--))
    command=$words[1]
  elif [[ $PREFIX != -* ]]; then
    local commands=({commands})
    _describe command commands
    return
  fi
fi
case $command in
{"".join(cases)}esac
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder with ndtrace-cli and ndtraced")
    parser.add_argument("--into", type=Path, required=True, help="a folder for the man pages and the completion")
    parser.add_argument("--emulator", nargs=argparse.REMAINDER, default=[], help="the command that runs the programs")
    flags = parser.parse_args()
    programs = [[*flags.emulator, str(flags.bin.resolve() / name)] for name in ("ndtrace-cli", "ndtraced")]
    cli, daemon = map(read_command, programs)
    version = ask(programs[0], "--version").split()[-1]
    flags.into.mkdir(parents=True, exist_ok=True)
    (flags.into / "ndtrace-cli.1").write_text(man_page(cli, 1, version, CLI_SECTIONS))
    (flags.into / "ndtraced.8").write_text(man_page(daemon, 8, version, DAEMON_SECTIONS))
    (flags.into / "completion.bash").write_text(bash_completion(cli, daemon))
    (flags.into / "completion.zsh").write_text(zsh_completion(cli, daemon))


if __name__ == "__main__":
    main()
