"""What each image feature costs, through HTTP: `python -m benchmarks.image_features [PART]...`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

from PIL import Image

from benchmarks.demo_speed import save_variant
from benchmarks.running import ask, in_turn, peak_mb, run_parts, serve, worker_of
from latentgate_models.image.sampling.samplers import SAMPLERS
from latentgate_models.image.sampling.schedules import OWN
from tests.image.drawing import encoded, hole, scene
from tests.processes import Cluster, Server


def drawing(
    server: Server, at_once: int = 16, interface: str = "whole", files: Any = None, **fields: Any
) -> Callable[[], object]:
    """Requests to `demo`, which by default draws 32 px in 20 guided steps."""
    path, options = ("edits", {"files": files}) if files else ("generations", {})
    one = partial(ask, server, f"/v1/images/{path}", interface, **options)

    def draw() -> object:
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(one, [{"prompt": "a red bag"} | fields] * at_once))

    return draw


def report(cases: dict[str, Callable[[], object]], rounds: int = 5) -> None:
    for name, seconds in in_turn(cases, rounds).items():
        print(f"{name}: {seconds * 1e3:.0f} ms")


def serve_wide(cluster: Cluster) -> Server:
    """`demo` itself makes only 32 px."""
    save_variant(cluster.folder / "wide", pos_embed_max_size=40)
    return serve(cluster, model=cluster.folder / "wide")


def features(cluster: Cluster) -> None:
    """16 requests at once."""
    draw, image = partial(drawing, serve(cluster, model="demo")), {"image": encoded(scene())}
    report(
        {name: draw(sampler=name) for name in SAMPLERS if name != OWN}
        | {
            "three previews": draw(interface="stream", partial_images=3),
            "progress": draw(interface="stream", progress=True),
            "CLIP guidance": draw(clip_guidance_scale=1),
            "an edit": draw(files=image, strength=1),
            "an edit with a mask": draw(files=image | {"mask": encoded(hole())}),
        }
    )


def interfaces(cluster: Cluster) -> None:
    """16 requests at once, by every way in."""
    servers = {"Redis": serve(cluster, model="demo"), "local": cluster.serve("--model", "demo")}
    ways = product(servers, ["whole", "stream", "background"])
    report({f"{name}, {way}": drawing(servers[name], interface=way) for name, way in ways}, 9)


def sizes(cluster: Cluster) -> None:
    server, wide = serve(cluster, model="demo"), serve_wide(cluster)
    draw = partial(drawing, server, 1)
    photo = partial(draw, size="32x32", strength=1)
    report(
        {
            "one request": draw(),
            "n = 10": draw(n=10),
            "200 steps": draw(steps=200),
            "1,000 steps": draw(steps=1000),
            "16 at once": drawing(server),
            "160 at once": drawing(server, 160),
            "96 px": drawing(wide, 1, size="96x96"),
            "320 px": drawing(wide, 1, size="320x320"),
            "an edit of a 1.2-megapixel JPEG": photo(files={"image": photograph(1265, 949)}),
            "of 12 megapixels": photo(files={"image": photograph(4000, 3000)}),
            "of 48 megapixels": photo(files={"image": photograph(8000, 6000)}),
        },
        3,
    )
    print(f"peak MB: worker {peak_mb(worker_of(server).pid)}, gateway {peak_mb(server.popen.pid)}")


def stored(cluster: Cluster) -> None:
    """Reading a job back."""
    http, usual = serve_wide(cluster).http, {"prompt": "a", "steps": 1, "size": "320x320"}
    cases = {}
    for n in 1, 16:
        reply = http.post("/v1/images/generations", json=usual | {"n": n, "response_format": "url"})
        cases[f"one URL of {n}"] = partial(http.get, reply.json()["data"][0]["url"])
    files = {"image": encoded(scene(1500, 1500), compress_level=0)}
    form = usual | {"size": "32x32", "background": True}
    job = http.post("/v1/images/edits", data=form, files=files).headers["location"]
    http.get(f"{job}/events")
    report(cases | {"a poll of an edit of 7 MB": partial(http.get, job)}, 9)


def photograph(width: int, height: int) -> bytes:
    return encoded(Image.fromarray(scene()).resize((width, height)), "JPEG")


if __name__ == "__main__":
    run_parts(features, interfaces, sizes, stored)
