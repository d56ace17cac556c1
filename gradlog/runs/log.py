"""Follows the event files under some directories or URLs, and sorts them into runs."""

from __future__ import annotations

import math
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from gradlog.notices import listed
from gradlog.runs.chains import Chains, chain_as_listed, chains_by_evidence, whole
from gradlog.runs.follower import Follower, Progress
from gradlog.runs.globs import Globs, Naming, suggested
from gradlog.runs.intake import RunType
from gradlog.runs.launches import Launch, launches_of, owners
from gradlog.runs.order import by_name
from gradlog.storage.remote import RemoteDirectory
from gradlog.storage.roots import Found, Locations, LogdirSpec, list_roots, roots_of
from gradlog.wording import counted

if TYPE_CHECKING:
    import pandas

MOST_NAMED = 20
# The run that a root is itself: the root's name, and what tells a second writer from the first.
_TOP = re.compile(r"(?:(.*)/)?\.((?: \(\w+ \d+\))*)", re.DOTALL)


class LogData(Generic[RunType]):
    """The runs by name, each a `run_type`. It is empty until `refresh` is called."""

    def __init__(
        self,
        logdir: Locations,
        run_type: type[RunType],
        histograms: Globs = None,
        links: bool = False,
        join: bool = False,
    ) -> None:
        self._roots = roots_of(logdir)
        places = [root.directory.location for root in self._roots]
        self.logdir = places[0] if len(places) == 1 else ", ".join(map(str, places))
        self.runs: dict[str, RunType] = {}
        # The names that links give to runs, each with the run's own name.
        self.links: dict[str, str] = {}
        self._run_type, self._reads_links = run_type, links
        # The runs of a TensorBoard may be yet to come.
        self._expects_runs = len(places) > 1 and not isinstance(logdir, LogdirSpec)
        self._joins = join
        self._found: list[Found] = []
        # Each folder is read as one run, which tells which files belong together. Where those are
        # not one whole folder, they are read again as the run that they make.
        naming = Naming(histograms)
        self._folders = Follower(self._roots, run_type, naming)
        self._regrouped = Follower(self._roots, run_type, naming)
        self._launches: dict[int, list[Launch]] = {}  # by the revision of their folder's run
        self._chains = Chains({}, {}, {})

    @property
    def is_remote(self) -> bool:
        """Whether a refresh sends requests to a store."""
        return any(isinstance(root.directory, RemoteDirectory) for root in self._roots)

    @property
    def files(self) -> list[Path | str]:
        """The event files found, whether or not they hold records."""
        return list(dict.fromkeys(file.path for file in self._folders.files.values()))

    @property
    def histogram_globs(self) -> list[str]:
        """What `histograms` could be, for the runs and reruns that have nothing else."""
        intakes = self._folders.intakes.values()
        return suggested(dict.fromkeys(tag for each in intakes for tag in each.unread_tags))

    @property
    def chains(self) -> dict[str, list[str]]:
        """The runs that `join` makes, each with the names that its launches have without it."""
        chains = self._chains.runs
        return {name: [each.name for each in chains[name]] for name in sorted(chains, key=by_name)}

    @property
    def resumed(self) -> list[str]:
        """The runs whose earlier steps are in another folder, which `join` would read with them."""
        later = (name for chain in self.chains.values() for name in chain[1:])
        return [] if self._joins else list(dict.fromkeys(later))

    @property
    def undecided(self) -> dict[str, list[str]]:
        """The runs that are not joined because they may continue several, each with those."""
        return dict(self._chains.undecided)

    @property
    def problems(self) -> list[str]:
        """What could not be read, and why."""
        problems = [problem for root in self._roots for problem in root.directory.problems]
        problems += self._empty_roots() if self._expects_runs else []
        problems += self._unread_histograms() if self.runs else []
        problems += [
            f"run {self.label_of(name)}: no batch names the tensors of "
            f"{counted(rows, 'row')} of the trace"
            for name, intake in self._folders.intakes.items()
            if (rows := intake.run.unnamed_rows)
        ]
        problems += [
            f"{file.path}: {problem}"
            for file in self._folders.files.values()
            for problem in (*file.problems, file.tail)
            if problem
        ]
        return problems

    def _unread_histograms(self) -> Iterator[str]:
        """Names the runs that a table of the others would otherwise lack without a word."""
        intakes, left_out = self._folders.intakes, defaultdict(list)
        for name in sorted(intakes, key=by_name):
            if globs := suggested(intakes[name].unread_tags):
                flags = " ".join(f"--histograms {shlex.quote(glob)}" for glob in globs)
                left_out[bool(intakes[name].run.span), flags].append(self.label_of(name))
        for (is_rerun, flags), labels in left_out.items():
            what = "the rerun in" if is_rerun else "run"
            what = what if len(labels) == 1 else what.replace("run", "runs")
            shown = " What is shown was logged before." if is_rerun else ""
            yield (
                f"{what} {listed(labels, MOST_NAMED)}: only plain histograms, which {flags} reads "
                f"as gradients.{shown}"
            )

    def _empty_roots(self) -> Iterator[str]:
        filled = self._folders.runs
        for root in self._roots:
            names = {each.same_as or each.run for each in self._found if each.root is root}
            if names.isdisjoint(filled):
                lacked = "gradlog records" if names else "event files"
                yield f"{root.directory.location}: has no {lacked}"

    def refresh(self, progress: Progress | None = None) -> bool:
        """Reads what was written since the last call, and says whether any run changed."""
        before = {name: run.revision for name, run in self.runs.items()}
        self._found = list_roots(self._roots)
        wanted = [each for each in self._found if self._reads_links or not each.same_as]
        self._folders.follow(wanted, progress)
        folders = self._folders.runs
        if self._find_launches(folders):
            self._find_chains()
        regrouped, replaced = self._regroup(wanted)
        self._regrouped.follow(regrouped, progress if regrouped else None)
        runs = {name: run for name, run in folders.items() if name not in replaced}
        runs |= self._regrouped.runs
        self.runs = {name: runs[name] for name in sorted(runs, key=by_name)}
        self._link()
        for run in self.runs.values():
            run.label = self.label_of(run.name)
        return before != {name: run.revision for name, run in self.runs.items()}

    def check(self) -> None:
        """Raises OSError, with the cause, if the last refresh could not open a directory at all."""
        for root in self._roots:
            root.directory.check()

    def label_of(self, name: str) -> str:
        """A root's own run is shown by the name of the root, or else of its directory."""
        top = _TOP.fullmatch(name)
        if top is None:
            return name
        chain = self._chains.runs.get(name)
        own = chain[-1].folder if chain else name.removesuffix(top[2])
        folder = next((each.folder for each in self._found if each.run == own), name)
        label = top[1] or posixpath.basename(whole(folder) if chain else folder) or "/"
        return (f"{label} (top)" if label in self.runs else label) + top[2]

    def _find_launches(self, folders: dict[str, RunType]) -> bool:
        """Says whether any has changed."""
        known = self._launches
        self._launches = {
            run.revision: known.get(run.revision) or launches_of(run, folders)
            for run in folders.values()
        }
        return known.keys() != self._launches.keys()

    def _find_chains(self) -> None:
        launches = [each for own in self._launches.values() for each in own]
        tops = {root.own_name for root in self._roots}
        # A glob may list other experiments too, so a list is taken at its word only if it fits.
        are_listed = self._expects_runs and len(launches) <= len(tops)
        as_listed = chain_as_listed(launches) if are_listed else None
        self._chains = chains_by_evidence(launches, are_listed)
        if as_listed and (self._joins or self._chains.runs):
            self._chains = as_listed

    def _regroup(self, wanted: list[Found]) -> tuple[list[Found], set[str]]:
        """The files of the runs that are not one whole folder, and the folders they replace."""
        runs = dict(self._chains.runs) if self._joins else {}
        joined = {launch for chain in runs.values() for launch in chain}
        replaced = {launch.folder for launch in joined}
        replaced |= {own[0].folder for own in self._launches.values() if len(own) > 1}
        by_folder, files = defaultdict(list), defaultdict(list)
        for each in wanted:
            by_folder[each.run].append(each)
        for own in (own for own in self._launches.values() if own[0].folder in replaced):
            runs |= {launch.name: [launch] for launch in own if launch not in joined}
            for launch, file in owners(own, by_folder[own[0].folder]):
                files[launch].append(file)
        cuts = self._chains.cuts if self._joins else {}
        return [
            file._replace(run=name, until=cuts.get((name, launch), math.inf))
            for name, chain in runs.items()
            for launch in chain
            for file in files[launch]
        ], replaced

    def _link(self) -> None:
        self.links = {each.run: each.same_as for each in self._found if each.same_as}
        if self._joins:
            homes = {one: name for name, chain in self.chains.items() for one in chain}
            homes |= {chain[-1]: name for name, chain in self.chains.items()}
            for name, target in list(self.links.items()):
                if target in homes:
                    self.links[name] = homes[target]
                    if homes[target] == whole(target) and whole(name) not in self.runs:
                        self.links[whole(name)] = homes[target]

    def __getitem__(self, name: str) -> RunType:
        name = name if name in self.runs else self.links.get(name, name)
        if name not in self.runs:
            known = listed(list(self.runs)) or "none"
            raise KeyError(f"no run named {name!r}; the log has {known}{self._hint()}")
        return self.runs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.runs)

    def to_pandas(self) -> pandas.DataFrame:
        """The rows of `RunData.to_pandas` for every run."""
        import pandas

        runs = list(self.runs.values()) or [self._run_type(".")]
        return pandas.concat([run.to_pandas() for run in runs], ignore_index=True)

    def __repr__(self) -> str:
        problems = f"; problems: {listed(self.problems)}" if self.problems else ""
        return f"<Log {str(self.logdir)!r}: runs {list(self.runs)}{problems}{self._hint()}>"

    def _hint(self) -> str:
        if not (globs := self.histogram_globs):
            return ""
        return f"; histograms={globs[0] if len(globs) == 1 else globs!r} reads more"
