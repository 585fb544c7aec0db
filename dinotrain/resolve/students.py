"""Resolves the settings of each of several students, from the common overrides and `students.NAME.KEY=VALUE`."""

import copy
from collections.abc import Sequence
from pathlib import Path

from dinotrain.config.fields import Flag, assign, differing, is_within, leaves
from dinotrain.config.hints import suggestion
from dinotrain.config.overrides import override_key
from dinotrain.config.schema.training import Config
from dinotrain.config.students import is_per_student, student_entries, student_values
from dinotrain.errors import UserError
from dinotrain.resolve.order import ResolvedRun, Sources, resolve_run
from dinotrain.resolve.recipe import overridden_keys, parse_training_overrides
from dinotrain.resolve.stored import StoredRun


def common_overrides(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if not override.startswith("students.")]


def resolve_students(job: ResolvedRun, overrides: Sequence[str], sources: Sources) -> dict[str, list[str] | None]:
    """The value of `config.students`. `job` has the common settings, and the preset students."""
    given = _overrides_by_student(job, overrides)
    students: dict[str, list[str] | None] = {}
    for name, chosen in (job.config.students | given).items():
        if chosen is None:  # removed by `students.NAME=null`
            continue
        try:
            student = _resolve_student(name, job, common_overrides(overrides), given.get(name) or [], sources)
        except UserError as error:
            raise UserError(f"students.{name}: {error}") from error
        students[name] = student_entries(name, job.config, student)
    return students


def _overrides_by_student(job: ResolvedRun, overrides: Sequence[str]) -> dict[str, list[str] | None]:
    """The overrides of each student without their prefix, or None for a student that is removed."""
    known = job.config.students
    given: dict[str, list[str] | None] = {}
    for override in overrides:
        if not override.startswith("students."):
            continue
        name, _, student_override = override.removeprefix("students.").partition(".")
        # A resume may repeat the removal of a student that the stored run no longer has.
        if name.endswith("=null") and (name.removesuffix("=null") in known or job.resumed_from):
            given[name.removesuffix("=null")] = None
        elif "=" in name or "=" not in student_override:
            hint = f"; there are {', '.join(known)}" if known else ""
            raise UserError(f"{override} must be students.NAME.KEY=VALUE, or students.NAME=null{hint}")
        else:
            given[name] = [*(given.get(name) or []), student_override]

    for name, student_overrides in given.items():
        if student_overrides and name not in known:
            _require_model(name, student_overrides, list(known))
    return given


def _require_model(name: str, overrides: Sequence[str], known: Sequence[str]) -> None:
    """An unknown name without a model is more likely a typing mistake than a new student."""
    if not any(override.startswith(("model=", "model.")) for override in overrides):
        raise UserError(
            f"there is no student {name!r}{suggestion(name, known)} (a new one needs students.{name}.model=)"
        )


def _resolve_student(name: str, job: ResolvedRun, common: list[str], given: list[str], sources: Sources) -> Config:
    preset = job.config.students.get(name) or []  # the student's overrides in the recipe or the stored run
    if any(override.startswith("batch.micro=") for override in preset):
        # The common micro-batch is then meant for the teacher.
        common = [override for override in common if not override.startswith("batch.micro=")]

    stored = job.resumed_from
    if stored and stored.students.get(name) == preset:
        return _resume_student(name, stored, job.config, common, given, sources.folder)

    student_sources = Sources(sources.folder, sources.read_weights)
    student = resolve_run([*preset, *common, *given], student_sources, name).config
    student.record = job.config.record
    # Settings that do not affect the result are copied from the job, which may have them from a stored run.
    student_keys = [override_key(override) for override in (*preset, *given)]
    for key, value, info in leaves(job.config):
        is_overridden = any(is_within(key, student_key) for student_key in student_keys)
        if not (info.shapes_result or is_per_student(key) or is_overridden):
            assign(student, key, value)
    return student


def _resume_student(
    name: str, stored: Config, job: Config, common: list[str], given: list[str], folder: Path | None
) -> Config:
    """A resumed student keeps its stored values, unless they are overridden for it or for all students."""
    changed_for_all = set(differing(job, stored)) | overridden_keys(parse_training_overrides(common, folder))
    changed_for_all.discard("batch.micro")
    kept = {key: value for key, value in student_values(stored, name).items() if key not in changed_for_all}
    stored_student = copy.deepcopy(job)
    for key, value in kept.items():
        assign(stored_student, key, value)

    overrides = [override for override in common if not override.startswith("recipe=")]
    overrides += given
    overrides += [f"plugins={file}" for file in job.plugins]  # the recipe, which is left out, may have named them
    student_keys = overridden_keys(parse_training_overrides(given, folder))
    sources = Sources(folder, find_stored=lambda *unused: StoredRun(stored_student, has_cluster=True))
    student = resolve_run(overrides, sources, name, keep_stored=kept.keys() - student_keys).config

    for key, value, info in leaves(job):
        if key not in student_keys and info.flags & (Flag.ONE_START | Flag.JOB_WIDE):
            assign(student, key, value)
    return student
