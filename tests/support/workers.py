"""Runs jobs in worker processes that a fault may ruin.

After an illegal access, every later CUDA call in that process fails too. So a worker is replaced after any
job that does not end well, and each outcome is handed over as it arrives.
"""

import faulthandler
import multiprocessing
import queue
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import SkipTest


def _attempt(function, job, seconds):
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return "passed", function(job)
    except SkipTest as reason:
        return "skipped", str(reason)
    except (Exception, SystemExit):
        return "failed", traceback.format_exc()
    finally:
        faulthandler.cancel_dump_traceback_later()


def outcomes(function, jobs, workers, seconds):
    """Yields (job, "passed", its result), or the job with "skipped" or "failed" and the reason."""
    waiting, finished = queue.SimpleQueue(), queue.SimpleQueue()
    for job in [*jobs, *[None] * workers]:
        waiting.put(job)

    def serve():
        while True:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                outcome = None
                while outcome != "failed":
                    if (job := waiting.get()) is None:
                        return
                    try:
                        outcome, detail = worker.submit(_attempt, function, job, seconds).result()
                    except BrokenProcessPool:
                        outcome, detail = "failed", f"the process crashed, or took over {seconds} s"
                    except Exception:  # The job or its result cannot be pickled.
                        outcome, detail = "failed", traceback.format_exc()
                    finished.put((job, outcome, detail))

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(workers)]
    for thread in threads:
        thread.start()
    for _ in jobs:
        yield finished.get()
    for thread in threads:
        thread.join()
