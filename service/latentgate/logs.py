"""Where log lines go. None of them holds a prompt, an output or a secret."""

import logging


def configure() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("latentgate").setLevel(logging.INFO)
    logging.getLogger("latentgate_models").setLevel(logging.INFO)
