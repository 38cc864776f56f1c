"""Brings a ledger to today's schema."""

from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, PrimaryKeyConstraint, String, Table, inspect, select

from tideover.errors import TideoverError
from tideover.ledger import schema

_version = Table(
    "alembic_version",
    MetaData(),
    Column("version_num", String(32), nullable=False),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def revision(connection: Connection) -> str | None:
    return connection.scalar(select(_version)) if inspect(connection).has_table(_version.name) else None


def migrate(connection: Connection) -> None:
    """The caller holds a lock that keeps other processes out."""
    found = revision(connection)
    if found is None:
        # A new ledger has no history to replay, and Alembic is slow to import.
        schema.metadata.create_all(connection, checkfirst=False)
        _version.create(connection, checkfirst=True)
        connection.execute(_version.insert().values(version_num=schema.REVISION))
    elif found != schema.REVISION:
        upgrade(connection)


def upgrade(connection: Connection) -> None:
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError:
        raise TideoverError(
            f"the ledger has format {revision(connection)}, which is newer than this tideover; upgrade tideover"
        ) from None
