"""Values reach a template in the form that it expects, and the marks of other tools decide what is scored."""

import json

import pytest
from chat_encoders import TOOL, TURNS, Chat, call, published
from chats import CHATML, assistant, user

from megasp.data.chat.encoder import ids_of
from megasp.data.chat.formats import RowReader
from megasp.errors import ConfigError

# It has a syntax of its own for objects, and pastes strings.
OWN_SYNTAX = (
    "{% macro show(value) %}{% if value is mapping %}{% for key, item in value.items() %}{{ key }}=^{{ item }}^;"
    "{% endfor %}{% else %}{{ value }}{% endif %}{% endmacro %}"
    "{% for tool in tools or [] %}{{ tool.function.name }}({{ tool.function.parameters.properties | list }})"
    "{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ show(m.content) }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}({{ show(call.function.arguments) }}){% endfor %}<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
OWN_WORDS = (
    "{% for m in messages if m.role in ('user', 'assistant', 'environment', 'observation') %}<|{{ m.role }}|>"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text | trim if part.type == 'text' }}{{ '(' + part.plan + ')' if part.type == 'plan' }}{% endfor %}"
    "{% endif %}{{ m.function_calls }}{{ m.aside if m.role == 'user' }}<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
ONLY_PARTS = (
    "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
PLAN = {"type": "plan", "plan": "P"}


def parts(*texts, **fields):
    return [{"type": "text", "text": text, **fields} for text in texts]


def result(content):
    return {"role": "tool", "tool_call_id": "1", "content": content}


def with_parameters(parameters):
    return TOOL | {"function": TOOL["function"] | {"parameters": parameters}}


def assert_renders_as(chat, given, expected=None):
    """The last sequence of the row `given` has the ids that `transformers` makes of the row `expected`."""
    fields = dict(expected or given)
    whole = chat.theirs.apply_chat_template(fields.pop("messages"), return_dict=False, **fields)
    assert ids_of(chat.encode(**given)[-1]).tolist() == whole


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    templates = {"chatml": CHATML, "syntax": OWN_SYNTAX, "words": OWN_WORDS}
    return {name: Chat(tmp_path_factory.mktemp(name), template) for name, template in templates.items()}


@pytest.mark.parametrize("arguments", ['{"x": 1}', '{"x":1}', json.dumps('{"x": 1}')])
def test_arguments_in_a_string_are_trained_in_the_models_own_syntax(chats, arguments):
    assert_renders_as(
        chats["syntax"], {"messages": [user("Q"), call(arguments)]}, {"messages": [user("Q"), call({"x": 1})]}
    )


@pytest.mark.parametrize(
    "tool",
    [
        with_parameters(json.dumps(SCHEMA)),
        with_parameters(SCHEMA | {"properties": json.dumps(SCHEMA["properties"])}),
        TOOL | {"function": json.dumps(with_parameters(SCHEMA)["function"])},
        json.dumps(with_parameters(SCHEMA)),
    ],
)
def test_a_tools_schema_in_a_string_is_decoded(chats, tool):
    expected = {"messages": TURNS, "tools": [with_parameters(SCHEMA)]}
    assert_renders_as(chats["syntax"], {"messages": TURNS, "tools": [tool]}, expected)


def test_a_tools_result_stays_an_object_only_where_the_template_can_print_one(tmp_path, chats):
    def row(content):
        return {"messages": [user("Q"), call({"x": 1}), result(content), assistant("A")]}

    assert_renders_as(chats["syntax"], row({"y": None}))
    assert_renders_as(chats["syntax"], row([{"y": None}]), row('[{"y": null}]'))
    dumping = Chat(
        tmp_path, OWN_SYNTAX.replace("show(m.content)", "m.content | tojson if m.role == 'tool' else m.content")
    )
    for content in ({"y": None}, [{"y": "é"}], [], 9, True, '{"y": 1}'):
        assert_renders_as(dumping, row(content))


@pytest.mark.parametrize(("name", "printed"), [("gptoss", '>{"y": null}<'), ("glm4moe", '\n{"y": null}\n')])
def test_published_templates_print_a_tools_object_as_json(tmp_path, name, printed):
    chat = published(tmp_path, name)
    assert printed in chat.text(chat.encode([user("Q"), call(), result({"y": None}), assistant("A")])[-1])


@pytest.mark.parametrize(
    "messages",
    [
        [user("Q"), assistant(None, function_calls="f()")],
        [user("Q"), assistant("", function_calls="f()"), {"role": "environment", "content": "9"}, assistant("A")],
        [*TURNS[:2], {"role": "observation", "content": "9"}, assistant("A")],
        [user(parts("a ", "b")), assistant([PLAN, *parts("c ", "d")])],
        [{"role": "user", "aside": "B"}, assistant([PLAN])],
    ],
)
def test_a_templates_own_roles_fields_and_parts_are_trained(chats, messages):
    assert_renders_as(chats["words"], {"messages": messages})
    chats["words"].assert_trained_as_served(messages)


def test_a_template_that_takes_only_parts_gets_text_as_one(tmp_path):
    chat = Chat(tmp_path, ONLY_PARTS)
    expected = [message | {"content": parts(message["content"])} for message in TURNS]
    assert_renders_as(chat, {"messages": TURNS}, {"messages": expected})
    prompt = chat.theirs.apply_chat_template(expected[:1], add_generation_prompt=True, return_dict=False)
    assert chat.ours.prompt([{"role": "user", "content": "Q1"}], {}) == prompt


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("chatml", {"messages": [user("Q"), assistant("A", function_calls="f()")]}, "leaves out `function_calls`"),
        ("chatml", {"messages": [{"role": "environment", "content": "9"}]}, 'has the role "environment"'),
        ("chatml", {"messages": [user("Q"), assistant([PLAN])]}, "takes only text, .* type 'plan'"),
        ("words", {"messages": [user("Q"), assistant([{"type": "poem"}, *parts("A")])]}, r"the part 1 \('poem'\)"),
        ("words", {"messages": [user("Q"), assistant(None, aside="B")]}, "leaves out `aside` of message 2"),
        ("words", {"messages": [user([{"type": "image"}]), assistant("A")]}, "parts of the type text"),
        ("syntax", {"messages": TURNS, "tools": [with_parameters("{x")]}, "`parameters` is the text .* not JSON"),
    ],
)
def test_what_a_template_cannot_print_is_refused(chats, template, row, message):
    with pytest.raises(ConfigError, match=message):
        chats[template].encode(**row)


@pytest.mark.parametrize(
    ("key", "wanted", "unwanted"),
    [
        ("weight", 1.0, 0),
        ("train", True, False),
        ("training", "true", "False"),
        ("loss", True, False),
        ("loss_weight", 1, 0.0),
        ("loss_mask", 1, 0),
        ("label", True, False),
        ("kto_tag", True, False),
        ("masked", False, True),
        ("rejected", False, True),
        ("rejected", 0, 1),
        ("chosen", "1", "0"),
    ],
)
def test_a_mark_is_honoured_on_a_reply_its_parts_or_its_row(chats, key, wanted, unwanted):
    chat, last = chats["chatml"], [["A2<|im_end|>"]]
    bad, good = {key: unwanted}, {key: wanted}
    assert chat.scored([user("Q1"), assistant("A1", **bad), user("Q2"), assistant("A2", **good)]) == last
    assert chat.scored([user("Q1"), assistant(parts("A", "1", **bad)), *TURNS[2:]]) == last
    assert chat.scored(TURNS[2:], **good) == last
    for row in (
        {"messages": TURNS},
        {"prompt": TURNS[:1], "completion": TURNS[1:2]},
        {"prompt": "Q", "completion": "A"},
        {"instruction": "Q", "output": "A"},
    ):
        assert chat.ours.encode(row | good, set()).sequences
        assert not chat.ours.encode(row | bad, warnings := set()).sequences
        assert any(f"--sft-ignore-fields {key}." in warning for warning in warnings)


@pytest.mark.parametrize(
    "fields",
    [
        {"label": "positive", "loss": 2.3, "train": "fold 2"},
        {"label": 3, "rejected": None},
        {"chosen": TURNS[2:], "rejected": [user("Q2"), assistant("no")]},
        {"rejected": "no"},
        {"chosen": "A2", "rejected": "1"},
        {"label": [3, 5], "loss": [2.3, 0], "images": [], "image": None, "audio": ""},
    ],
)
def test_fields_that_mark_no_reply_of_the_conversation_change_nothing(chats, fields):
    assert chats["chatml"].scored(TURNS[2:], **fields) == [["A2<|im_end|>"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("Q"), assistant("A", loss_weight=0.5)]}, r"`messages\[1\]` has the loss_weight 0.5"),
        ({"messages": TURNS, "weight": 2}, "The row has the weight 2"),
        ({"messages": TURNS, "loss_mask": [0, 0, 0, 1]}, "a list in `loss_mask`"),
        ({"messages": TURNS, "label": [False, True]}, "a list in `label`"),
        ({"messages": [user("Q") | {"images": ["a.png"]}, assistant("A")]}, r"`messages\[0\]` has `images`"),
        ({"messages": [user("Q"), assistant("A", thinking="a", reasoning="b")]}, "in `thinking` and `reasoning`"),
        ({"messages": TURNS, "label": 0}, "has the `label` 0"),
        ({"messages": [user("Q"), assistant(parts("A", weight=0) + parts("B"))]}, "`weight` leaves only some parts"),
        ({"messages": [user("Q"), assistant("A", train_detail=[{"train": False}])]}, "has `train_detail`"),
        ({"messages": [user("Q") | {"train": True}, assistant("A")]}, "has `train`: true"),
        ({"messages": TURNS[:3], "chosen": assistant("A"), "rejected": assistant("B")}, "`chosen` and `rejected`"),
        ({"messages": TURNS, "chosen": "other", "rejected": "A2"}, "preference pair"),
        ({"prompt": "Q", "completion": "B", "rejected": "B"}, "preference pair, with `rejected`"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused_by_name(chats, row, message):
    with pytest.raises(ConfigError, match=message):
        chats["chatml"].ours.encode(row, set())


@pytest.mark.parametrize("key", ["thinking", "reasoning"])
def test_reasoning_comes_from_the_field_that_is_filled(key):
    row = {"messages": [user("Q"), assistant("A", **{"reasoning_content": "", "thinking": "", key: "R"})]}
    reply = RowReader().read(row, set()).messages[1]
    assert (reply["reasoning_content"], reply["thinking"]) == ("R", "R")


def test_a_run_under_the_first_rules_reads_its_rows_as_before():
    row = {"messages": [user("Q"), assistant("A", reasoning_content="", reasoning="R")], "images": ["a"], "chosen": 0}
    messages, scored, _ = RowReader(version=1).read(row, set())
    assert (messages[1]["reasoning_content"], scored) == ("", [1])
