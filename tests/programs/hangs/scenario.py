"""Runs one function of a program in this folder: PROGRAM FUNCTION [--fixed].

The function runs again and again, so that one with a race hangs in the end. --fixed repairs its bug.
"""

import multiprocessing
import sys
import threading
import time

FIXED = "--fixed" in sys.argv
forking = multiprocessing.get_context("fork")


def thread(target, *arguments, daemon=False):
    started = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=daemon)
    started.start()
    return started


def process(target, *arguments):
    started = forking.Process(target=target, args=arguments, name=target.__name__)
    started.start()
    return started


def main(functions):
    print("ready", flush=True)
    while True:
        functions[sys.argv[1]]()
        print("done", flush=True)
        time.sleep(0.3)
