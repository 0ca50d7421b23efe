import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuco_ray.backends.cuda.turns import turn_on


def test_a_user_that_always_wants_the_gpu_lets_another_in():
    gpu, order = f"test-{uuid.uuid4()}", []

    def use(name, turns):
        for _ in range(turns):
            with turn_on([gpu]):
                order.append(name)
                time.sleep(0.1)
                order.append(name)

    with ThreadPoolExecutor() as pool:
        greedy = pool.submit(use, "greedy", 12)
        while not order:
            time.sleep(0.01)
        use("other", 1)
    greedy.result()
    for path in Path("/tmp").glob(f"cuco-ray-{gpu}*"):
        path.unlink()
    assert order[::2] == order[1::2]
    assert order[-1] == "greedy"
