"""Every test here that takes `store` runs on SQLite, and under `make test-postgres` on PostgreSQL."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from llama_actors import open_model
from tests.support.postgres import running_server


@pytest.fixture(scope="session")
def postgres():
    with running_server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "chats.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def worker(store, tmp_path):
    """Opens a model on the store. Two of them share nothing else, like two processes."""
    return lambda source, **options: open_model(source, store=store, cache_dir=tmp_path / "cache", **options)


@pytest.fixture
def sql(store):
    def execute(statement):
        if store.startswith("postgresql:"):
            with psycopg.connect(store, options="-c search_path=llama_actors") as connection:
                cursor = connection.execute(statement)
                return cursor.fetchall() if cursor.description else []
        with closing(sqlite3.connect(store)) as connection, connection:
            return connection.execute(statement).fetchall()

    return execute
