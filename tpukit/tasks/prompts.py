"""The words that an embedding model wants before a query, a document or any other text."""

import dataclasses

from tpukit.config import TaskOptions
from tpukit.data.tokenizing import Tokenizing
from tpukit.models.heads.modules import Modules
from tpukit.tasks.several_texts import Text

_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def with_flags(modules: Modules, asked: TaskOptions) -> Modules:
    """With a prompt named "query" and one named "document", and the default that was asked for."""
    prompts, default = dict(modules.prompts), modules.default_prompt_name
    both = None if asked.prompt in _NAMES else prompts.get(asked.prompt or "", asked.prompt)
    for role, given in (("query", asked.query_prompt), ("document", asked.document_prompt)):
        own = [prompts[name] for name in _NAMES[role] if name in prompts]
        unnamed = "" if own else prompts.get(default or "", "")
        prompts[role] = given or both or next(filter(None, own), unnamed)
    if asked.prompt:
        default = asked.prompt if asked.prompt in prompts else "default"
        prompts[default] = prompts.get(asked.prompt, asked.prompt)
    return dataclasses.replace(modules, prompts=prompts, default_prompt_name=default)


class Prompt:
    """Makes a `Text` for one of the model's prompts, or with no name, for its default one."""

    def __init__(self, modules: Modules, name: str | None, tokenizing: Tokenizing) -> None:
        self._words = modules.prompts.get(name or modules.default_prompt_name or "", "")
        self._lower, self._unpooled = modules.do_lower_case, 0
        if self._words and not modules.include_prompt:
            ids = tokenizing.backend.encode(self("").parts[0]).ids
            self._unpooled = len(ids) - len(tokenizing.frame[1])

    def __call__(self, written: str, label: float = 0.0, id_: int | None = None) -> Text:
        whole = self._words + written
        return Text((whole.lower() if self._lower else whole,), written, self._unpooled, label, id_)
