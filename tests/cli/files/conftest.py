import itertools

import pytest

from tidings.cli.files.options import ReadOptions
from tidings.cli.files.tables import open_table
from tidings.protocol.column_types import parse_schema, type_text


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Opens content as a table, and adds its `records`, `types` and `values` by column."""
    folder, numbers = tmp_path_factory.mktemp("tables"), itertools.count()

    def read(content, known=None, names=(), **options):
        path = folder / str(next(numbers))
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = open_table(path, ReadOptions(**options), known and parse_schema(known), names)
        table.records = [row for batch in table.batches() for row in batch.to_pylist()]
        table.types = {field.name: type_text(field.type) for field in table.schema}
        table.values = {name: [row[name] for row in table.records] for name in table.types}
        table.said = "\n".join(table.notes)
        assert table.rows == len(table.records)
        return table

    return read
