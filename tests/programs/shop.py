"""A FastAPI service with a bad p99. Run it as: python shop.py PORT [--fixed]

Needs: fastapi, uvicorn, uvloop and sqlalchemy
"""

import asyncio
import sys
import time

import sqlalchemy
import uvicorn
from fastapi import FastAPI

FIXED = "--fixed" in sys.argv
app = FastAPI()
engine = sqlalchemy.create_engine(
    "sqlite:///file:shop?mode=memory&uri=true",
    poolclass=sqlalchemy.QueuePool,
    pool_size=2,
    max_overflow=0,
    connect_args={"check_same_thread": False},
)


def charge_card():
    time.sleep(0.3)  # stands for a payment library that blocks


def fetch_price():
    time.sleep(0.05)  # stands for a call to another service


@app.get("/health")
async def health():
    return "ok"


@app.get("/pay")
async def pay():
    if FIXED:
        await asyncio.to_thread(charge_card)
    else:
        charge_card()


@app.get("/item")
def item():
    with engine.connect() as connection:
        name = connection.scalar(sqlalchemy.text("select 'teapot'"))
        price = None if FIXED else fetch_price()
    return name, fetch_price() if FIXED else price


uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
