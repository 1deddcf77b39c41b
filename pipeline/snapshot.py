"""Some journals as they are at one moment: their schema, and the tasks that read them."""

from functools import partial

import pyarrow as pa

from ..message.arrow.inference import Shape
from ..message.arrow.schemas import merge_schemas
from ..protocol.errors import GapError, InvalidError
from .options import ReadOptions
from .places import POSITIONS, Places
from .plan import Plan, Task, make_plan
from .rows import Rows
from .sources import list_sources
from .summary_cache import Delegate


class Snapshot:
    def __init__(self, options: ReadOptions, delegate: Delegate | None = None) -> None:
        self.options, self.delegate = options, delegate
        listing = partial(list_sources, options.address, options.selector, tail=options.tail)
        self._gap: GapError | None = None  # It is no fault of a stream that is past it.
        try:
            self.sources = listing(skip_gaps=options.skip_gaps)
        except GapError as gap:
            self.sources, self._gap = listing(skip_gaps=True), gap
        # If the schema is inferred: the records' own fields, and what those came from.
        self.fields: dict[str, pa.DataType] = {}
        self.shapes: dict[str, Shape] | None = None
        self._places = Places(self.sources, options)
        self._plan: Plan | None = None

    def infer_schema(self) -> pa.Schema:
        options, fields = self.options, self._find_fields()
        assert self._plan is not None
        self.fields, self.shapes = {each.name: each.type for each in fields}, self._plan.shapes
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
        return pa.schema([*fields, *pa.schema(self._places.types | added)])

    def rows(self, schema: pa.Schema) -> Rows:
        # Only the records can tell whether such a name means their own field.
        if self._plan is None and self._places.types.keys() & set(schema.names):
            self._find_fields()
        return Rows(schema, self._places, self.options)

    def tasks(self) -> list[Task]:
        if self._gap:
            raise self._gap
        return (self._plan or self._make_plan(infer=False)).tasks

    def _make_plan(self, *, infer: bool) -> Plan:
        null = self.options.null_value
        return make_plan(self.sources, infer=infer, null=null, delegate=self.delegate)

    def _find_fields(self) -> pa.Schema:
        self._plan = self._make_plan(infer=True)
        fields = merge_schemas([source.spec for source in self.sources], self._plan.shapes)
        self._places.yield_to(fields.names)
        return fields
