from latentgate_models.image.load import load_image_engine
from latentgate_models.loader.hub import DEMO
from tests.image.drawing import distance, draw, job, pictures, pixels, run


def counted(step_cache):
    """An engine, and a list that grows with each pass of its network."""
    engine, passes = load_image_engine(DEMO, step_cache=step_cache), []
    predict = engine.family.predict
    engine.family.predict = lambda *arguments: passes.append(1) or predict(*arguments)
    return engine, passes


def test_step_caching_skips_passes_keeps_the_picture_and_ignores_neighbours():
    (plain, all_passes), (caching, fewer) = counted(0), counted(0.2)
    exact, near = (draw(each, "a red bag", num_inference_steps=40) for each in (plain, caching))
    assert len(all_passes) == 40
    assert len(fewer) < 25
    assert 0 < abs(exact - near).mean() < 4
    ours, other = job("a red bag", num_inference_steps=40), job("a blue coat", id="other")
    assert distance(pixels(pictures(run(caching, other, ours)[1])[0].data), near) <= 1
