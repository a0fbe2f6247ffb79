"""Four threads use a pooled SQLite engine, logging, and an HDF5 file each."""

import io
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import sqlalchemy as sa
from sqlalchemy import orm

logging.basicConfig(stream=io.StringIO(), level="INFO")
folder = tempfile.TemporaryDirectory()
engine = sa.create_engine(f"sqlite:///{folder.name}/db", connect_args={"timeout": 30})


class Base(orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "row"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]


Base.metadata.create_all(engine)


def work(i):
    with orm.Session(engine) as s:
        s.add(Row(name="x"))
        s.commit()
        s.scalars(sa.select(Row).where(Row.name.regexp_match("x"))).all()
    logging.info("row %d", i)
    with h5py.File(io.BytesIO(), "w") as f:
        f.create_dataset("d", data=np.arange(1000), compression="gzip")[::2]
        f.visititems(lambda name, item: None)


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(16)))
print("ok")
