"""Some journals as they are at one moment: their schema, and the tasks that read them."""

from functools import partial

import pyarrow as pa

from ..message.arrow.inference import Shape
from ..message.arrow.schemas import field_names, merge_schemas
from ..protocol.errors import GapError, InvalidError
from .options import ReadOptions
from .places import POSITIONS, Places
from .plan import Plan, make_plan
from .rows import Rows
from .sources import list_sources
from .summary_cache import Delegate
from .tasks import Task


class Snapshot:
    def __init__(self, options: ReadOptions, delegate: Delegate | None = None) -> None:
        self.options, self.delegate = options, delegate
        listing = partial(list_sources, options.address, options.selector, tail=options.tail)
        self._gap: GapError | None = None  # It is no fault of a stream that is past it.
        try:
            self.sources = listing(skip_gaps=options.skip_gaps)
        except GapError as gap:
            self.sources, self._gap = listing(skip_gaps=True), gap
        self.fields: dict[str, pa.DataType] | None = None  # The records' own, if inferred.
        self.shapes: dict[str, Shape] | None = None  # If they were needed.
        self._places = Places(self.sources, options)
        self._plan: Plan | None = None

    def infer_schema(self) -> pa.Schema:
        options = self.options
        fields = merge_schemas([source.spec for source in self.sources], self._find_shapes())
        self.fields = {each.name: each.type for each in fields}
        corrupt = {options.column_name_of_corrupt_record: pa.string()}
        added = POSITIONS | (corrupt if options.mode == "permissive" else {})
        if clash := added.keys() & set(fields.names):
            raise InvalidError(
                f"records of {options.selector!r} have a field {min(clash)}, which is the name of "
                "a column that Tidings adds. Give a schema without it."
            )
        if not fields.names and options.mode == "failfast":  # Raises, if malformed records are why.
            for _ in Rows(fields, self._places, options).read(self.tasks()):
                pass
        if not options.positions:
            added = {name: type for name, type in added.items() if name not in POSITIONS}
        return pa.schema([*fields, *self._places.fields(), *pa.schema(added)])

    def rows(self, schema: pa.Schema) -> Rows:
        # Only the records can tell whether such a name means their own field.
        if self._plan is None and self._places.may_name(schema.names):
            self._find_shapes()
        return Rows(schema, self._places, self.options, any_case=self.fields is None)

    def tasks(self) -> list[Task]:
        if self._gap:
            raise self._gap
        return (self._plan or self._make_plan(infer=False)).tasks

    def _make_plan(self, *, infer: bool) -> Plan:
        null = self.options.null_value
        return make_plan(self.sources, infer=infer, null=null, delegate=self.delegate)

    def _find_shapes(self) -> dict[str, Shape]:
        self._plan = self._make_plan(infer=True)
        self.shapes = self._plan.shapes
        self._places.yield_to(field_names((source.spec for source in self.sources), self.shapes))
        return self.shapes
