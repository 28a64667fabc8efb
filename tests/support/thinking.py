"""A tiny checkpoint that has tokens for reasoning, and a template that may open it."""

import shutil

from tests.support.checkpoints import tiny

TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if free is defined %}{% elif enable_thinking is false and always is undefined %}<think>

</think>

{% else %}<think>
{% endif %}{% endif %}"""
FREE = {"chat_template_kwargs": {"free": True}}  # the model decides whether it reasons


def thinker(folder):
    shutil.copytree(tiny("qwen3"), folder, dirs_exist_ok=True)
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("tool_response>", "think>"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
