"""One type for each column of rows whose parts each have their own."""

import pyarrow as pa

from learn.errors import DataError

_REMEDY = "Give it one type in all of them first."


def common(schemas: list[pa.Schema]) -> pa.Schema:
    distinct = list(dict.fromkeys(schema.remove_metadata() for schema in schemas))
    if len(distinct) == 1:
        return schemas[0]
    return pa.schema(map(_common_field, zip(*distinct, strict=True)))


def _common_field(fields: tuple[pa.Field, ...]) -> pa.Field:
    try:
        alone = [pa.schema([field]) for field in fields]
        return pa.unify_schemas(alone, promote_options="permissive").field(0)
    except pa.ArrowException:
        kinds = " and ".join(dict.fromkeys(str(field.type) for field in fields))
        raise DataError(
            f"Column {fields[0].name!r} has the types {kinds} in different shards or blocks. "
            f"{_REMEDY}"
        ) from None


def cast(schema: pa.Schema, table: pa.Table) -> pa.Table:
    columns = []
    for field, column in zip(schema, table.columns, strict=True):
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowException as error:
            raise DataError(
                f"Column {field.name!r} is {column.type} in some shards or blocks, and others "
                f"need {field.type}, which cannot hold it: {error}. {_REMEDY}"
            ) from None
    return pa.table(columns, schema=schema)
