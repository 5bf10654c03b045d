"""The image endpoints, through the `openai` client and a real server."""

import base64
import io
import json
import re
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import openai
import pytest
from openai.types import (
    ImageEditCompletedEvent,
    ImageEditPartialImageEvent,
    ImageGenCompletedEvent,
    ImageGenPartialImageEvent,
    ImagesResponse,
)
from PIL import Image, ImageCms

from tests.image import checkpoints
from tests.image.drawing import distance, encoded, hole, pixels, scene
from tests.processes import eventually

PROMPT = "a red sneaker"
QUICK = {"seed": 7, "num_inference_steps": 4}


@pytest.fixture(scope="module")
def server(module_cluster):
    return module_cluster.serve("--model", "demo")


def generate(server, prompt=PROMPT, **fields):
    return server.openai.images.generate(prompt=prompt, extra_body=QUICK | fields)


def edit(server, image, mask=openai.omit, **fields):
    return server.openai.images.edit(
        prompt=PROMPT, image=image, mask=mask, extra_body=QUICK | fields
    )


def content(image):
    return base64.b64decode(image.b64_json)


def first(reply):
    return pixels(content(reply.data[0]))


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **fields)
    return raised.value.status_code, raised.value.param, raised.value.body["message"]


def test_the_whole_reply_is_openais(server):
    reply = ImagesResponse.model_validate_json(
        server.http.post("/v1/images/generations", json={"prompt": PROMPT}).text
    )
    assert (reply.size, reply.output_format) == ("32x32", "png")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (4, 16)
    red, green, blue = first(reply).mean((0, 1))
    assert red > 3 * max(green, blue)


def test_the_start_warns_of_nothing(server):
    generate(server)
    assert not re.search("torchvision|warn", server.output(), re.IGNORECASE)


def test_concurrent_requests_equal_their_solo_results(server):
    samplers = ["euler", "heun", "dpmpp_2m", "ddim", "ddpm", "euler_maruyama", "langevin"]
    requests = [
        {"sampler": name, "size": ["32x32", "24x32"][i % 2], "num_inference_steps": 12 - i}
        for i, name in enumerate(samplers)
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        together = list(pool.map(lambda fields: generate(server, **fields), requests))
    for fields, reply in zip(requests, together, strict=True):
        assert distance(first(reply), first(generate(server, **fields))) <= 1


def test_image_i_uses_the_seed_plus_i(server):
    images = generate(server, n=4, seed=7).data
    assert [image.seed for image in images] == [7, 8, 9, 10]
    assert len({image.b64_json for image in images}) == 4
    assert distance(pixels(content(images[2])), first(generate(server, seed=9))) <= 1


def test_a_pngs_settings_draw_it_again(server):
    fields = {"seed": None, "sampler": "ddpm", "negative_prompt": "blue", "flow_shift": 2}
    image = generate(server, n=2, clip_guidance_scale=1, embed_settings=True, **fields).data[1]
    body = Image.open(io.BytesIO(content(image))).text["latentgate"]
    again = server.http.post("/v1/images/generations", content=body).json()["data"][0]
    assert json.loads(body)["seed"] == again["seed"] == image.seed
    assert distance(pixels(base64.b64decode(again["b64_json"])), pixels(content(image))) <= 1


def test_a_png_holds_no_prompt_unless_asked(server):
    upload = encoded(scene())
    assert PROMPT.encode() not in content(generate(server).data[0])
    assert PROMPT.encode() not in content(edit(server, upload).data[0])
    assert PROMPT.encode() in content(edit(server, upload, embed_settings=True).data[0])


@pytest.mark.parametrize(
    ("param", "value", "remedy"),
    [
        ("lora", "ink", "no adapter 'ink'"),
        ("lora_scale", 0, "`lora`"),
        ("cfg_scale", 1, "`guidance_scale`"),
        ("true_cfg_scale", 4, "`guidance_scale`"),
        ("scheduler", "karras", "`sampler`"),
        ("use_karras_sigmas", True, "`sampler`"),
        ("clip_skip", 2, "leave it out"),
        ("guidance_rescale", 0.7, "leave it out"),
        ("control_image", "aGk=", "leave it out"),
        ("input_fidelity", "high", "`strength`"),
        ("num_outputs_per_prompt", 2, "`n`"),
        ("generator_device", "cuda", "CPU generator"),
        ("negative_prompt", "blur <lora:ink:0.8>", "`lora`"),
    ],
)
def test_another_servers_field_is_refused_with_what_to_use(server, param, value, remedy):
    for call, arguments in (generate, ()), (edit, (encoded(scene()),)):
        status, named, message = refusal(call, server, *arguments, **{param: value})
        assert (status, named) == (400, param)
        assert remedy in message


def test_structured_and_misplaced_fields_are_refused(server):
    lora, upload = {"name": "ink", "scale": 0.5}, encoded(scene())
    assert refusal(generate, server, lora=[lora])[:2] == (400, "lora")
    assert refusal(edit, server, upload, lora=lora)[:2] == (400, "lora")  # sent as lora[name]
    assert refusal(generate, server, image="aGk=")[:2] == (400, "image")
    tagged = 'a bag <sd_cpp_extra_args>{"seed": 1}</sd_cpp_extra_args>'
    assert refusal(generate, server, tagged)[:2] == (400, "prompt")
    files = {"image": upload, "control_image": upload}
    reply = server.http.post("/v1/images/edits", data={"prompt": PROMPT}, files=files)
    assert reply.json()["error"]["param"] == "control_image"


def test_values_that_change_nothing_pass(server):
    neutral = {"lora": [], "lora_scale": 1, "guidance_rescale": 0.0, "enable_teacache": False}
    neutral |= {"clip_skip": -1, "generator_device": "cpu", "moderation": "auto"}
    upload = encoded(scene())
    assert generate(server, **neutral).data == generate(server).data
    assert edit(server, upload, **neutral).data == edit(server, upload).data


def test_a_long_prompt_is_read_whole_or_cut_openly(server):
    long = PROMPT + " very" * 12 + " shiny laces"
    status, param, message = refusal(generate, server, "very " * 2048, stream=True)
    assert (status, param) == (400, "prompt")
    assert "2049 tokens" in message and "reads 2048" in message
    assert generate(server, long).usage.input_tokens == 18
    cut = generate(server, long, negative_prompt=long + "!", truncate_prompt=True).data[0]
    assert cut.truncated == {"prompt": "shiny laces", "negative_prompt": "shiny laces!"}


@pytest.mark.parametrize(
    ("param", "value", "remedy"),
    [
        ("size", "1024x1024", "Set size to 32x32."),
        ("size", "30x20", "24x16 or 32x24"),
        ("size", "large", "WIDTHxHEIGHT"),
        ("n", 10**30, "from 1 to 16"),
        ("sampler", "plms", "euler"),
        ("output_format", "svg", "png"),
        ("background", "transparent", "opaque"),
    ],
)
def test_a_refusal_names_the_field_and_the_remedy(server, param, value, remedy):
    status, named, message = refusal(generate, server, **{param: value})
    assert (status, named) == (400, param)
    assert remedy in message


def test_other_spellings_give_the_same_picture(server):
    loose = {"size": " 32 × 32", "sampler": "Euler", "output_format": "PNG", "background": "auto"}
    loose |= {"quality": "hd", "style": "vivid", "user": "ann", "negative_prompt": "", "n": None}
    reply = server.openai.images.generate(
        prompt=" A RED sneaker.\n", extra_body={"steps": "4", "seed": 7, **loose}
    )
    assert distance(first(reply), first(generate(server))) == 0
    assert generate(server, width=16, height=24).size == "16x24"


@pytest.mark.parametrize(("name", "kind"), [("jpg", "JPEG"), ("jpeg", "JPEG"), ("webp", "WEBP")])
def test_formats(server, name, kind):
    fine, coarse = (
        content(generate(server, output_format=name, output_compression=quality).data[0])
        for quality in (100, 10)
    )
    assert Image.open(io.BytesIO(fine)).format == kind
    assert len(coarse) < len(fine)
    assert np.abs(pixels(fine) - first(generate(server))).mean() < 8


def test_a_stream_sends_previews_then_the_picture_with_usage(server):
    stream = server.openai.images.generate(
        prompt=PROMPT, stream=True, partial_images=2, extra_body=QUICK
    )
    *previews, last = (event.to_dict() for event in stream)
    previews = [ImageGenPartialImageEvent.model_validate(each) for each in previews]
    last = ImageGenCompletedEvent.model_validate(last)
    assert [each.partial_image_index for each in previews] == [0, 1]
    assert last.usage.total_tokens == 20
    assert content(last) == content(generate(server).data[0])
    early, late = (np.abs(pixels(content(p)) - pixels(content(last))).mean() for p in previews)
    assert 0 < late < early


def test_a_stream_reports_steps_when_asked(server):
    stream = server.openai.images.generate(
        prompt=PROMPT, n=2, stream=True, extra_body=QUICK | {"progress": True}
    )
    steps = [(e.index, e.step, e.steps) for e in stream if e.type == "image_generation.progress"]
    assert sorted(steps) == [(index, step, 4) for index in (0, 1) for step in (1, 2, 3, 4)]


def test_an_edit_streams_under_its_own_names(server):
    stream = server.openai.images.edit(
        prompt=PROMPT, image=encoded(scene()), stream=True, partial_images=1
    )
    preview, last = (event.to_dict() for event in stream)
    assert ImageEditPartialImageEvent.model_validate(preview).partial_image_index == 0
    assert ImageEditCompletedEvent.model_validate(last).usage.input_tokens == 4 + 16


def test_the_masks_transparent_pixels_are_repainted(server):
    edited = first(edit(server, encoded(scene()), encoded(hole())))
    assert distance(edited[:, 16:], scene()[:, 16:]) == 0
    assert np.abs(edited[:, :16] - scene()[:, :16]).mean() > 30


def test_a_strength_that_rounds_to_no_steps_runs_one(server):
    original = content(generate(server, "a blue bag").data[0])
    stream = server.openai.images.edit(
        prompt=PROMPT, image=original, stream=True, extra_body={"strength": 0.01, "progress": True}
    )
    progress, last = stream
    assert (progress.step, progress.steps) == (1, 1)
    assert np.abs(pixels(content(last)) - pixels(original)).mean() < 8


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return encoded(np.rot90(scene()), exif=exif), scene()


def translucent():
    return encoded(np.dstack([scene(), np.full((32, 32), 51, np.uint8)])), scene() * 0.2 + 204


def palette():
    indexes, colours = np.indices((32, 32))[0].astype(np.uint8) // 16, [(9, 9, 9), (200, 40, 0)]
    image = Image.fromarray(indexes).convert("P")
    image.putpalette(np.ravel(colours).tolist())
    return encoded(image, transparency=0), np.array([(255, 255, 255), colours[1]])[indexes]


def grey():
    return encoded(scene()[..., 0]), scene()[..., :1]


def sixteen_bits():
    return encoded(scene()[..., 0].astype(np.uint16) * 257), scene()[..., :1]


def cmyk():
    return encoded(Image.fromarray(scene()).convert("CMYK"), "JPEG", quality=100), scene()


def profiled():
    """Its profile swaps the red and green primaries."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    return encoded(scene(), icc_profile=swapped), scene()[..., [1, 0, 2]]


def webp():
    return encoded(scene(), "WEBP", lossless=True), scene()


@pytest.mark.parametrize(
    "make", [rotated, translucent, palette, grey, sixteen_bits, cmyk, profiled, webp]
)
def test_an_upload_is_read_as_a_viewer_shows_it(server, make):
    upload, shown = make()
    mask = np.full((32, 32, 4), 255, np.uint8)
    mask[:, 0, 3] = 0  # all but the first column comes back as it was read
    assert distance(first(edit(server, upload, encoded(mask)))[:, 1:], shown[:, 1:]) <= 3


def test_a_photo_gets_the_nearest_size_in_its_shape(server):
    assert edit(server, encoded(scene(4032, 3024), "JPEG")).size == "32x24"
    edited = first(edit(server, encoded(scene(100, 100)), encoded(hole(100, 100))))
    assert distance(edited[:, 17:], scene()[:, 17:]) <= 8


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(encoded(255 - hole()[..., 3]), id="white on black"),
        pytest.param(encoded(255 - hole()[..., [3, 3, 3]], "JPEG"), id="JPEG"),
        pytest.param(encoded(Image.fromarray(hole()[..., 3] == 0)), id="one bit"),
        pytest.param(encoded(hole(16, 16)), id="smaller"),
        pytest.param(encoded(255 - hole(96, 96)[..., 3]), id="larger"),
    ],
)
def test_other_masks_of_the_same_area_give_the_same_picture(server, mask):
    upload = encoded(scene())
    assert edit(server, upload, mask).data == edit(server, upload, encoded(hole())).data


def bomb(side):
    """A tiny PNG whose header claims `side` x `side` pixels."""
    png = encoded(scene())
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("image", "mask", "status", "param"),
    [
        pytest.param(b"", None, 400, "image", id="empty"),
        pytest.param(b"<svg/>", None, 400, "image", id="not a picture"),
        pytest.param(encoded(scene())[:-40], None, 400, "image", id="cut PNG"),
        pytest.param(encoded(scene(), "JPEG")[:-40], None, 400, "image", id="cut JPEG"),
        pytest.param(bomb(8000), None, 413, "image", id="too many pixels"),
        pytest.param(bomb(100_000), None, 413, "image", id="far too many pixels"),
        pytest.param(bytes(33 << 20), None, 413, None, id="too many bytes"),
        pytest.param([encoded(scene())] * 2, None, 400, "image", id="two pictures"),
        pytest.param(encoded(scene()), b"junk", 400, "mask", id="damaged mask"),
        pytest.param(encoded(scene()), encoded(hole(32, 16)), 400, "mask", id="wider mask"),
        pytest.param(encoded(scene()), encoded(0 * scene()), 400, "mask", id="black mask"),
        pytest.param(encoded(scene()), encoded(scene()), 400, "mask", id="coloured mask"),
    ],
)
def test_a_bad_upload_is_refused(server, image, mask, status, param):
    assert refusal(edit, server, image, mask or openai.omit)[:2] == (status, param)


def data_url(array):
    return "data:image/png;base64," + base64.b64encode(encoded(array)).decode()


@pytest.mark.parametrize(
    "files",
    [
        {"images": [{"image_url": data_url(scene())}], "mask": {"image_url": data_url(hole())}},
        {"image": data_url(scene()), "mask": data_url(hole())},
        {"image": [data_url(scene()).partition(",")[2].rstrip("=")], "mask": data_url(hole())},
    ],
    ids=["OpenAI's", "plain", "bare base64"],
)
def test_an_edit_sent_as_json_equals_the_form(server, files):
    reply = server.http.post("/v1/images/edits", json=QUICK | files | {"prompt": PROMPT})
    assert (
        ImagesResponse(**reply.json()).data == edit(server, *map(encoded, (scene(), hole()))).data
    )


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("abc", "not an image"),
        ("data:image/png;base64,é", "base64"),
        ({"file_id": "file-1"}, "no file store"),
        ([], "needs an image"),
    ],
)
def test_a_json_edit_without_a_picture_is_refused(server, image, cause):
    reply = server.http.post("/v1/images/edits", json={"prompt": PROMPT, "image": image})
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)


def test_an_address_is_not_fetched(server):
    url = generate(server, response_format="url").data[0].url
    reply = server.http.post("/v1/images/edits", json={"prompt": PROMPT, "image": url})
    assert "never fetched" in reply.json()["error"]["message"]


def test_open_webuis_requests(server):
    fields = {"model": "demo", "prompt": PROMPT, "n": 1, "size": "32x32"}
    fields["response_format"] = "b64_json"
    query = "?api-version=2025-04-01-preview"
    made = server.http.post(f"/v1/images/generations{query}", json=fields).json()["data"][0]
    assert "url" not in made
    upload = ("3f1c.png", base64.b64decode(made["b64_json"]), "image/png")
    for name in ("image", "image[]"):
        form = fields | {"background": "auto", "seed": ""}
        reply = server.http.post(f"/v1/images/edits{query}", data=form, files=[(name, upload)])
        assert pixels(base64.b64decode(reply.json()["data"][0]["b64_json"])).shape == (32, 32, 3)


def test_a_url_serves_the_picture_to_whoever_has_it(server):
    url = generate(server, n=2, response_format="url", output_format="webp").data[1].url
    fetched = httpx2.get(url)
    assert fetched.headers["content-type"] == "image/webp"
    assert fetched.content == content(generate(server, n=2, output_format="webp").data[1])
    assert httpx2.get(url.partition("?")[0]).content == fetched.content  # as streams give it
    job, secret, name = url.rsplit("/", 2)
    for wrong in (f"{job}/é/{name}", f"{job}/{secret}/2.webp", f"{job}0/{secret}/{name}"):
        assert httpx2.get(wrong).status_code == 404


def test_an_edit_in_the_background_has_the_same_result(server):
    upload = encoded(scene())
    form = QUICK | {"prompt": PROMPT, "background": True}
    job = server.http.post("/v1/images/edits", data=form, files={"image": upload})
    path, direct = job.headers["location"], edit(server, upload)
    assert "event: image_edit.completed" in server.http.get(f"{path}/events").text
    result = ImagesResponse(**server.http.get(path).json()["result"])
    assert (result.data, result.usage) == (direct.data, direct.usage)


@pytest.fixture(scope="module")
def tuned(module_cluster, tmp_path_factory):
    """An operator's own settings, and a model with two adapters, of which one overflows."""
    folder = tmp_path_factory.mktemp("sd3")
    transformer = checkpoints.save("sd3", folder).transformer
    ink, nan = tmp_path_factory.mktemp("ink"), tmp_path_factory.mktemp("nan")
    checkpoints.save_lora(ink / "pytorch_lora_weights.safetensors", transformer)
    checkpoints.save_lora(nan / "pytorch_lora_weights.safetensors", transformer, scale=1e30)
    return module_cluster.serve(
        *("--model", folder, "--lora", f"ink={ink}", "--lora", f"nan={nan}"),
        *("--truncate-prompt", "--embed-settings", "--result-ttl", 2),
    )


def test_a_plain_request_is_untouched_by_a_lora_before_it(tuned):
    before = first(generate(tuned))
    assert distance(first(generate(tuned, model="ink")), before) > 5
    assert distance(first(generate(tuned)), before) == 0


def test_lora_sets_an_adapters_strength_however_it_is_sent(tuned):
    half, upload = {"name": "ink", "scale": 0.5}, encoded(scene())
    plain, full = generate(tuned), generate(tuned, model="ink")
    assert distance(first(generate(tuned, lora="ink")), first(full)) == 0
    assert generate(tuned, model="ink", lora=[half | {"scale": 0}], embed_settings=False).data == (
        generate(tuned, embed_settings=False).data
    )
    halved = generate(tuned, lora=[half])
    assert min(distance(first(halved), first(other)) for other in (plain, full)) > 5
    assert b'"scale": 0.5' in content(halved.data[0])
    forms = [first(edit(tuned, upload, lora=each)) for each in ([half], half, json.dumps([half]))]
    assert distance(forms[0], forms[1]) == distance(forms[0], forms[2]) == 0
    assert distance(forms[0], first(edit(tuned, upload, lora="ink"))) > 0
    for lora in [half, half], [half | {"scale": 1e9}], [{"name": "oil"}], [half | {"path": "/a"}]:
        status, param, _ = refusal(generate, tuned, lora=lora)
        assert status == 400 and param.startswith("lora")


def test_a_non_finite_image_is_an_error_and_the_others_go_on(tuned):
    steps = {"num_inference_steps": 30}
    others = tuned.openai.images.generate(
        prompt=PROMPT, stream=True, extra_body=QUICK | steps | {"progress": True}
    )
    status, _, message = refusal(generate, tuned, model="nan")
    assert status == 422 and "NaN" in message
    assert content(list(others)[-1]) == content(generate(tuned, **steps).data[0])


def test_the_operator_can_make_cutting_prompts_and_embedding_settings_the_default(tuned):
    image = generate(tuned, "x" * 75 + "yz").data[0]
    assert image.truncated == {"prompt": "yz"}
    assert "latentgate" in Image.open(io.BytesIO(content(image))).text
    assert Image.open(io.BytesIO(content(generate(tuned, embed_settings=False).data[0]))).text == {}
    assert refusal(generate, tuned, "x" * 3000, truncate_prompt=False)[:2] == (400, "prompt")


def test_a_url_expires(tuned):
    url = generate(tuned, response_format="url").data[0].url
    assert httpx2.get(url).status_code == 200
    eventually(lambda: httpx2.get(url).status_code == 404)
