"""`minivllm batch IN OUT`: answer a file of requests or a spreadsheet, with no server."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minivllm.batch import excel
from minivllm.batch.journal import Journal
from minivllm.batch.jsonl import read_rows
from minivllm.batch.plan import JobOptions, Plan, plan_jsonl, plan_sheet
from minivllm.batch.progress import Progress, Tally
from minivllm.batch.runner import BatchRunner
from minivllm.batch.sheet import Sheet
from minivllm.cli.parser import take_sampling
from minivllm.errors import MinivllmError
from minivllm.settings import NamedSettings, configure_process
from minivllm.utils.terminal import print_note
from minivllm.utils.text import WINDOWS_1252

OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl")  # than a spreadsheet job writes


def run(options: dict[str, Any]) -> int:
    source, target = Path(options.pop("input")), Path(options.pop("output"))
    prompt, system, encoding = map(options.pop, ("prompt", "system", "encoding"))
    rerun_cut = options.pop("rerun_cut")
    defaults = take_sampling(options)
    job_options = JobOptions(configure_process(NamedSettings, options), defaults)
    job = Job(source, target, job_options, rerun_cut)
    if prompt is None and (system, encoding) != (None, None):
        raise MinivllmError("--system and --encoding are for a spreadsheet, and need --prompt")
    try:
        if source.exists() and target.exists() and target.samefile(source):
            raise MinivllmError("the input and the output must be different files")
        if prompt is None:
            return job.run_jsonl()
        messages = {"system": system, "user": prompt} if system else {"user": prompt}
        return job.run_sheet(Sheet(source, messages, job_options, encoding))
    except OSError as error:
        raise MinivllmError(f"cannot write {target}: {error.strerror}") from None


@dataclass
class Job:
    source: Path
    target: Path
    options: JobOptions
    rerun_cut: bool

    def run_jsonl(self) -> int:
        next(read_rows(self.source), None)  # an input that cannot be read leaves no output behind
        with closing(Journal(self.target, self.rerun_cut)) as journal:
            plan = plan_jsonl(self.source, journal, self.options, self.rerun_cut)
            tally = self._run(plan, journal, mark_free_text=False)
        print_note(tally.summary())
        return int(tally.failed + tally.cut > 0)

    def run_sheet(self, sheet: Sheet) -> int:
        with closing(Journal(self._journal_path(), self.rerun_cut)) as journal:
            plan = plan_sheet(sheet.rows, journal)
            self._describe(sheet, unused=len(journal.results) - len(plan.kept), plan=plan)
            try:
                tally = self._run(plan, journal, mark_free_text=True)
            except KeyboardInterrupt:
                self._write(sheet, journal)
                raise
            self._write(sheet, journal)
        tally.total += len(sheet.ragged)
        tally.failed += len(sheet.ragged)
        print_note(tally.summary())
        unusable = tally.cut if "response_format" in self.options.defaults else 0
        return int(tally.failed + unusable > 0)

    def _run(self, plan: Plan, journal: Journal, mark_free_text: bool) -> Tally:
        if differences := self.options.differences(plan.kept):
            print_note(f"warning: earlier results had other settings: {'; '.join(differences)}")
        tally = Tally(plan)
        if len(plan.kept) == plan.total:
            journal.resume()
            return tally
        from minivllm.local_ring import LocalRing  # after the checks, since torch is slow to import

        ring = LocalRing(self.options.settings)
        journal.resume()
        runner = BatchRunner(journal, self.options, mark_free_text)
        with closing(Progress(self.source, len(plan.kept), tally)) as progress:
            runner.run(ring, plan.pending, progress.report)
        return tally

    def _journal_path(self) -> Path:
        """Return the journal of a spreadsheet's output, if that is ours to write."""
        target = self.target
        if target.suffix.lower() in OTHER_FORMATS:
            raise MinivllmError(f"the output is CSV or TSV, so {target} needs such a name")
        if target.exists() and not target.is_file():
            raise MinivllmError(f"{target} must be a plain file, since a journal lies beside it")
        path = target.with_name(f"{target.name}.journal")
        if target.exists() and target.stat().st_size and not path.exists():
            raise MinivllmError(f"{target} exists and has no journal; delete it or name another")
        return path

    def _describe(self, sheet: Sheet, unused: int, plan: Plan) -> None:
        """Tell what was assumed about the input, and which of its rows will not run."""
        source, table = self.source, sheet.table
        if table.encoding == WINDOWS_1252:
            print_note(f"{source} is read as Windows-1252; if it is not, name its --encoding")
        if table.header_at:
            print_note(f"{source}: the header is in row {table.header_at + 1}")
        if sheet.skipped:
            print_note(f"{source}: {len(sheet.skipped)} skipped, as the prompt's cells are empty")
        for number, error in sheet.ragged.items():
            print_note(f"{source}, row {number}: {error}")
        if unused and plan.pending:
            print_note(f"{unused} earlier results are for other cells, prompts, models or flags")

    def _write(self, sheet: Sheet, journal: Journal) -> None:
        delimiter = excel.output_delimiter(sheet.table, self.target)
        rows = sheet.with_results(journal.records(), delimiter)
        sep_line = sheet.table.has_sep_line and delimiter == sheet.table.delimiter
        excel.write_table(self.target, rows, delimiter, sep_line)
        for number, cells in enumerate(rows, 1):
            if max(map(len, cells)) > excel.MAX_CELL:
                print_note(f"{self.target}, row {number}: a cell is too long for Excel to open")
