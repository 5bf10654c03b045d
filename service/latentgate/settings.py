"""Every setting, once. The field `kv_cache_mb` is the flag `--kv-cache-mb` and the environment
variable `LATENTGATE_KV_CACHE_MB`."""

import json
import re
from collections.abc import Collection
from ipaddress import ip_address
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from latentgate_models.contract import LoadError

DEFAULT_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "demo"]


def _split(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _parse(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse)]
# A flag that may be repeated is a comma-separated list in the environment.
Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Secrets = Annotated[list[SecretStr], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    heading: ClassVar[str] = ""  # in --help, of the fields that a class is the first to declare

    model_config = SettingsConfigDict(
        env_prefix="LATENTGATE_", env_ignore_empty=True, hide_input_in_errors=True
    )


class DeviceSettings(Settings):
    heading = "Devices, memory and batches"

    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="auto, cpu, cuda, cuda:N or mps.",
    )
    tensor_parallel: int = Field(
        1, ge=1, le=64, description="GPUs that share a text model's weights, from --device on."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads; by default, one a core.")
    kv_cache_mb: int | None = Field(
        None, ge=1, description="For a text model; by default about 1024, or a GPU's free memory."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="On a GPU, `fp8` rounds keys and values, to hold nearly twice as many."
    )
    batch_invariant: bool = Field(
        True, description="On a GPU, slower kernels make a seed or temperature 0 repeat exactly."
    )
    context_length: int | None = Field(
        None, ge=2, description="By default the model's, or as much as the KV cache holds."
    )
    max_sequences: int | None = Field(
        None, ge=1, description="Text sequences run at once; by default 64, or 256 on a GPU."
    )
    step_tokens: int | None = Field(
        None, ge=1, description="Tokens computed in one step; by default 256, or 4096 on a GPU."
    )
    stall_timeout: float = Field(
        600, ge=2, description="Seconds in one step, or preparing one job, that count as a hang."
    )


class EngineSettings(DeviceSettings):
    heading = "Models"

    draft_model: str | None = Field(
        None,
        description="A small text model to guess tokens ahead, or `mtp`: the model's own head.",
    )
    step_cache: float = Field(
        0, ge=0, le=1, description="Lossy: how far a DiT's input may drift while it reuses a step."
    )
    speculate: bool = Field(True, description="Check guessed tokens ahead; the output is the same.")
    quantize: Literal["auto", "none", "bf16", "int8", "int4", "fp8"] = Field(
        "auto",
        description="`auto` is the checkpoint's precision, `none` float32; the others round.",
    )
    lora: Names = Field(
        [], description="NAME=PATH of an adapter; with several models, NAME=PATH=MODEL. Repeatable."
    )
    component: Names = Field(
        [],
        description="NAME=FILE, such as an image model's transformer in FP8 or GGUF; "
        "with several models, NAME=FILE=MODEL. Repeatable.",
    )
    served_model_name: Names = Field(
        [], description="What clients call the model; with several models, NAME=MODEL. Repeatable."
    )
    chat_template: Names = Field(
        [], description="A Jinja file to use instead; with several models, FILE=MODEL. Repeatable."
    )
    generation_config: JsonObject = Field(
        {},
        description='JSON that overrides generation_config.json; {"MODEL": {...}} for one model.',
    )

    @field_validator("lora", "component")
    @classmethod
    def _named(cls, entries: list[str]) -> list[str]:
        if not all(re.fullmatch("[^=]+(=[^=]+){1,2}", entry) for entry in entries):
            raise ValueError("write NAME=PATH, or NAME=PATH=MODEL")
        if len({tuple(entry.split("=")[::2]) for entry in entries}) < len(entries):
            raise ValueError("one NAME is given twice")
        return entries

    def adapters(self, model: str) -> dict[str, str]:
        """Name -> path, of the adapters for `model`."""
        return dict(_named_for(model, self.lora))

    def components(self, model: str) -> dict[str, str]:
        """Name -> file, of the components that replace `model`'s own."""
        return dict(_named_for(model, self.component))

    def served_name(self, model: str) -> str:
        return _value_for(model, self.served_model_name) or model

    def template_file(self, model: str) -> str | None:
        return _value_for(model, self.chat_template)

    def _check_names(self, models: list[str]) -> None:
        for field, value in ("served_model_name", "NAME"), ("chat_template", "FILE"):
            flag, entries = f"--{field.replace('_', '-')}", getattr(self, field)
            each = [_values_for(model, entries) for model in models]
            if any(len(values) > 1 or "" in values for values in each):
                raise ValueError(f"a model takes one {flag}, as {value} or {value}=MODEL")
        if sum(len(self.components(model)) for model in models) != len(self.component):
            raise ValueError(
                f"write each --component once, as NAME=FILE=MODEL, with MODEL among {models}"
            )
        names = [name for m in models for name in (self.served_name(m), *self.adapters(m))]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{repeated[0]!r} is the name of two models or adapters")

    def overrides(self, model: str, other_kinds: Collection[str]) -> dict[str, Any]:
        """What `generation_config` says for `model`.

        Where models are served together, keys in `other_kinds` are left to the other models.
        """
        models = {model, *self._models()}
        others = {*models, *(other_kinds if len(models) > 1 else ())}
        common = {key: value for key, value in self.generation_config.items() if key not in others}
        if not isinstance(own := self.generation_config.get(model, {}), dict):
            raise LoadError(f"--generation-config should have a JSON object for {model}")
        return common | own

    def _models(self) -> list[str]:
        return []


class RedisSettings(Settings):
    heading = "Redis"

    redis_url: SecretStr | None = Field(None, description="Without one, jobs are kept in memory.")
    redis_password: SecretStr | None = Field(None, description="Replaces any in --redis-url.")


class NodeSettings(RedisSettings):
    """What gateways and workers have in common."""

    heading = "Network and access"

    host: str = Field("127.0.0.1", description="The address to listen on.")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="A port for /metrics, /health and /ready, with no key."
    )


class AccessSettings(NodeSettings):
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    api_key: Secrets = Field([], description="A bearer key that clients must send. Repeatable.")
    allow_anonymous: bool = Field(False, description="Listen beyond loopback with no key.")
    allowed_host: Names = Field([], description="With no key, a further Host name to answer to.")

    @field_validator("api_key")
    @classmethod
    def _trimmed(cls, keys: list[SecretStr]) -> list[SecretStr]:
        trimmed = [SecretStr(key.get_secret_value().strip()) for key in keys]
        if not all(trimmed):
            raise ValueError("a key is blank")
        return trimmed

    @model_validator(mode="after")
    def _closed_by_default(self) -> Self:
        if not (self.api_key or self.allow_anonymous or _is_loopback(self.host)):
            raise ValueError(
                f"anyone who can reach {self.host} could use this server: "
                "set --api-key, or --allow-anonymous if that is what you want"
            )
        return self


class HttpSettings(AccessSettings):
    heading = "Requests and their limits"

    max_body_mb: int = Field(32, ge=1, description="The largest request body.")
    client_timeout: float = Field(
        75,  # outlasts proxies' and clients' idle connections
        ge=1,
        description="Seconds that a connection may be idle, or late with its headers or body.",
    )
    max_queue: int = Field(2048, ge=1, description="Jobs that one key may have waiting on a model.")
    max_stored_mb: int | None = Field(
        None,
        ge=1,
        description="Requests and results that one key may have stored; "
        "by default a quarter of Redis's maxmemory, or 256.",
    )
    job_timeout: float = Field(3600, gt=0, description="Seconds from acceptance to the deadline.")
    result_ttl: float = Field(3600, gt=0, description="Seconds that a background result is kept.")
    resume_window: float = Field(
        60, ge=2, description="Seconds in which a client whose gateway died can resume its job."
    )
    keep_alive: float = Field(15, gt=0, description="Seconds of silence before an SSE comment.")
    truncate_prompt: bool = Field(False, description="Cut image prompts that are too long.")
    embed_settings: bool = Field(
        False,
        description="Write the prompt and settings into PNGs, unless a request says otherwise.",
    )


class GatewaySettings(HttpSettings):
    heading = "Models"

    redis_url: SecretStr = Field(
        description="redis://[:password@]host[:port], rediss:// for TLS, "
        "or redis+sentinel://[:password@]host[:port],.../name."
    )
    model: Names = Field([], description="A model to queue for even while it has no worker.")


class WorkerSettings(EngineSettings, NodeSettings):
    redis_url: SecretStr = Field(description="The gateways' Redis.")
    model: str = Field(description="OWNER/NAME[:Q4_K_M][@REVISION], a folder, a file or `demo`.")

    @model_validator(mode="after")
    def _one_name_and_template(self) -> Self:
        self._check_names([self.model])
        return self


class ServeSettings(HttpSettings, EngineSettings):
    heading = "Models"

    model: Names = Field(
        DEFAULT_MODELS,
        description="OWNER/NAME[:Q4_K_M][@REVISION], a folder, a file or `demo`. Repeatable.",
    )

    def _models(self) -> list[str]:
        return self.model

    @model_validator(mode="after")
    def _each_adapter_has_one_base(self) -> Self:
        names = [name for model in self.model for name in self.adapters(model)]
        if sorted(names) != sorted(entry.partition("=")[0] for entry in self.lora):
            raise ValueError(f"write each --lora as NAME=PATH=MODEL, with MODEL among {self.model}")
        return self

    @model_validator(mode="after")
    def _each_name_and_template_has_one_model(self) -> Self:
        models = list(dict.fromkeys(self.model))
        for flag, entries in (
            ("--served-model-name as NAME", self.served_model_name),
            ("--chat-template as FILE", self.chat_template),
        ):
            if any(sum(len(_values_for(m, [entry])) for m in models) != 1 for entry in entries):
                raise ValueError(f"write each {flag}=MODEL, with MODEL among {models}")
        self._check_names(models)
        return self


def _named_for(model: str, entries: list[str]) -> list[tuple[str, str]]:
    """An entry is NAME=PATH, or NAME=PATH=MODEL."""
    parts = (entry.split("=") for entry in entries)
    return [(name, path) for name, path, *base in parts if base in ([], [model])]


def _values_for(model: str, entries: list[str]) -> list[str]:
    """An entry is VALUE, or VALUE=MODEL."""
    parts = (entry.partition("=") for entry in entries)
    return [value for value, _, named in parts if named in ("", model)]


def _value_for(model: str, entries: list[str]) -> str | None:
    return next(iter(_values_for(model, entries)), None)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
