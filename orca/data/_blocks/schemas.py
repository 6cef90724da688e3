"""Finds one schema for blocks whose column types differ, and casts the blocks to it."""

import pyarrow as pa

from learn.errors import DataError

_REMEDY = "Give it one type in all of them first."


def unify(schemas: list[pa.Schema]) -> pa.Schema:
    """Returns a schema whose types can hold all these, which must have the same columns."""
    distinct = list(dict.fromkeys(schema.remove_metadata() for schema in schemas))
    if len(distinct) == 1:
        return schemas[0]
    return pa.schema(map(_unify_fields, zip(*distinct, strict=True)))


def _unify_fields(fields: tuple[pa.Field, ...]) -> pa.Field:
    try:
        single_field_schemas = [pa.schema([field]) for field in fields]
        return pa.unify_schemas(single_field_schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        types = " and ".join(dict.fromkeys(str(field.type) for field in fields))
        raise DataError(
            f"Column {fields[0].name!r} has the types {types} in different shards or blocks. "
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


def untyped(names: list[str]) -> pa.Schema:
    """Returns a schema with null types, for columns whose types only their rows could tell."""
    return pa.schema((name, pa.null()) for name in names)
