"""Chat templates against jinja2, in the environment that transformers gives it."""

import importlib.metadata
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unicodedata import ucd_3_2_0

import jinja2
import pytest
import tokenizers
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_theirs

import onnxgrad as og

TEMPLATES = {
    file.stem: file
    for file in sorted(importlib.metadata.files("trl"))
    if file.parent.name == "chat_templates" and file.suffix == ".jinja"
}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": f'Calls <{name}> & "waits".', "parameters": parameters}
    return {"type": "function", "function": function}


def tool_call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


TOOLS = [
    tool(
        "weather",
        city={"type": "string", "description": "Such as Zürich's", "enum": ["Zürich", "東京"]},
        days={"type": "integer", "description": "How many", "default": 3, "nullable": True},
    ),
    tool(
        "plot",
        values={"type": "array", "description": "Heights", "items": {"type": "number"}},
        Style={"type": "object", "description": "", "properties": {"dash": {"type": "boolean"}}},
    ),
]
CALLS = [
    tool_call(1, "weather", city="Zürich <'a'>", days=2),
    tool_call(2, "plot", values=[1.0, 1e-7, None], Style={"dash": True, "name": "it's\n"}),
]
RESULTS = [
    turn("tool", '{"rain": 0.5}', name="weather", tool_call_id="call00001"),
    turn("tool", "Drawn", name="plot", tool_call_id="call00002"),
]
SYSTEM, ASK, REPLY = turn("system", "Be brief."), turn("user", "Hi"), turn("assistant", "Hello")
STRAY = "\u3000 \n Größe 😀 \\ '東京' {{ x }}\t\x1f\xa0\r\n"
THOUGHT = turn("assistant", "<think>\nHm.\n</think>\n\nYes")
REASONED = turn("assistant", "Yes", reasoning_content=" Hm. ", thinking=" Hm. ")
PARTS = [{"type": "image"}, {"type": "text", "text": " What is it? "}]
PROMPT = {"add_generation_prompt": True}
CHATS = [
    ([ASK], PROMPT),
    ([ASK, REPLY], {}),
    ([SYSTEM, ASK, REPLY, ASK], PROMPT | {"enable_thinking": False}),
    ([turn(role, STRAY) for role in ("system", "user", "assistant")], {}),
    ([ASK, THOUGHT, ASK, THOUGHT], {}),
    ([SYSTEM, ASK, REASONED, ASK, REASONED], PROMPT | {"enable_thinking": True}),
    ([turn("user", PARTS), turn("assistant", PARTS[1:])], {}),
    ([REPLY, SYSTEM, ASK, ASK, turn("user", "")], PROMPT),
    ([], {}),
    ([ASK], PROMPT | {"tools": TOOLS}),
    (
        [SYSTEM, ASK, turn("assistant", "", tool_calls=CALLS[:1]), RESULTS[0], REPLY],
        {"tools": TOOLS},
    ),
    ([ASK, turn("assistant", "Wait", tool_calls=CALLS), *RESULTS[::-1]], PROMPT | {"tools": TOOLS}),
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    model = tokenizers.models.BPE({"<s>": 0, "</s>": 1, "a": 2, "aa": 3}, [("a", "a")])
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL))

    def with_template(source):
        (folder / "chat_template.jinja").write_bytes(source.encode())
        return og.Tokenizer(folder)

    return with_template


def theirs(source, messages, **variables):
    defaults = SPECIAL | {"tools": None, "documents": None, "add_generation_prompt": False}
    return compile_theirs(source).render(defaults | variables, messages=messages)


@pytest.mark.parametrize("name", TEMPLATES)
def test_published_template(load, name):
    source = TEMPLATES[name].locate().read_bytes().decode()
    tokenizer = load(source)
    rendered = 0
    for messages, variables in CHATS:
        try:
            expected = theirs(source, messages, **variables)
        except (jinja2.TemplateError, TypeError) as error:
            is_raised = type(error) is jinja2.TemplateError
            message = re.escape(str(error).split("\n")[0]) if is_raised else "(?!.*not supported)"
            with pytest.raises(og.Error, match=rf"line \d+: {message}"):
                tokenizer.chat(messages, **variables)
        else:
            rendered += 1
            # The date in a template may change between two renderings.
            text = tokenizer.chat(messages, **variables)
            assert text == expected or text == theirs(source, messages, **variables)
    assert rendered > 0


VARIABLES = {
    "s": " Größe, 東京 😀\n",
    "d": {"b": 1, "A": [1.5, None, True], "items": "it's", "pop": 2},
    "people": [{"name": "b", "age": 3}, {"name": "A", "age": 3}, {"name": "C", "age": 1}],
    "x": "given",
}
EXPRESSIONS = r"""
1 + 2 * 3 - -4, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 4 / 2, true + 1, -0.0, 2 * 3 ~ 4
1e16, 1e15, 1e-4, 1e-5, 0.1 + 0.2, 1e308 * 10, -1 | string, 'ab' * 2, 2 * [1], 'a' * -1
1 < 2 <= 2, 3 > 2 > 2, 1 == 1.0 == true, 'é' > 'z', [1, 2] < [1, 3], (1,) == [1], u == v
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, {'a': 1, 'b': 2, 'a': 3}, (), (1,), [u], none
0 or '' or 'a', 1 and [], not 1 in [1], 1 not in u, 'ö' in s, 'b' in d, 1 if 0, 1 if 0 else 2
'a' "b", '\x41\u00e9\U0001F600\101\n\q\'', ['"', "'", '\'"', '\x00\x7f\xa0\u200b\\é']
s[1], s[-2], s[99], s[2:6], s[-4:], s[::-1], s[5:1:-2], s | length, s | list, s | last
d.A[1:], d.A[::-1], d.A[-9:9], d.A[2:1], d.A.0, d.A[3], d.A['k'], d[[]], none.k, [[1, 2]].0.1
d['items'], d.items is callable, d.items.k, d.pop, d['pop'], s.title is defined, s.k is defined
d.get('b'), d.get('c'), d.get('c', 0), d.keys() | list, d.values() | list, d.items() | list
s.split(), s.split(','), s.split(none, 1), 'aXbXc'.split('X', maxsplit=1), ''.split(), s.find('東')
s.strip(), s.lstrip(), s.rstrip('\n😀'), s | trim, 'xax' | trim('x'), u | trim, none | trim
s.startswith(' G'), s.endswith(('a', '\n')), s.replace('ö', 'oe'), 111 | replace(1, 2, 2)
s | upper, 'ÉİA' | lower, 'éCOLE x' | capitalize, 'aB-c (dE f_g' | title, '-'.join('abc')
d | tojson, d | tojson(indent=2), [[], {}] | tojson(indent='\t'), {1: (2,), none: 0} | tojson
s | tojson(ensure_ascii=true), '\b\x01\x7f<' | tojson, d | tojson(sort_keys=1, separators=',:')
d | dictsort, d | dictsort(true, reverse=true), people | sort(attribute='age', reverse=true)
['b', 'A', 'a'] | sort, ['b', 'A', 'a'] | unique | list, d | items | list, u | items | list
people | selectattr('age', '>', 1) | map(attribute='name') | map('upper') | join(', ')
people | rejectattr('k') | list, [0, 1, 2] | select | list, none | reject('odd') | list
people | join('', attribute='age'), people | map(attribute='k', default=0) | list, [] | first
1 if [] | select else 0, d | first, d | last, s | reverse, d.A | reverse | list, u | length
u | default('a'), '' | default('a'), '' | d('a', true), none | default(1), d | string
' 12 ' | int, '1.9' | int, 'a' | int(7), -2.5 | int, '+1e3' | float, none | float, '' | float
'<' + ('<' | safe) + "'", '<' ~ ('<' | safe), (' <' | safe | trim) + '&', '<"' | e | e
u is sequence, d is sequence, d.keys() is sequence, s is iterable, 1 is iterable, d is mapping
true is number, true is integer, 1 is true, 0 is sameas false, 4 is divisibleby 2, 1 is in [1]
range(3) | list, range(5, 0, -2) | list, range(2, 1) | length, range(9)[-1], 2 in range(3)
dict(d, b=2, **{'c': 3}), namespace(d, k=1).k, strftime_now('%Y%%') | length
""".strip().splitlines()
BAD_EXPRESSIONS = """
u.k
u[0]
u + 1
u | tojson
u | int
none | length
tools[1:]
1 + 'a'
1 < 'a'
1 / 0
-'a'
1 in s
[] in d
[1, 'a'] | sort
d.A.append(1)
d.update({})
d.A | select | length
s.split('')
s[::0]
'-'.join([1])
range(100001)
namespace(_k=1)
dict(a=1, **{'a': 2})
""".strip().splitlines()
STATEMENTS = [
    "a\r\n  {% if 1 %}\n b\r\t{# c #}\n  {{ 1 }}\n {% endif %}\n\n",
    "a \n {%- if 1 -%} \n b \n {%+ endif +%}\n c \xa0{{- 1 -}} \n{#- -#} d {% if 1 %} {% endif %}",
    "{{ {'a': {'b': '}}'}} }} { %} {{ 1 }}  {% if 0: %}a{% elif 0 %}b{% else %}c{% endif %}",
    "{% for i in 'abc' %}{{ loop.index, loop.revindex0, loop.first, loop.last, loop.length,"
    " loop.previtem, loop.nextitem }}{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy'), (2, 'zw')] if k > 1 %}{{ a, loop.length }}{% endfor %}",
    "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}"
    "{{ i }}{% endfor %}",
    "{% for i in u %}{% else %}a{% endfor %}{% for i in [1] %}{% break %}{% else %}b{% endfor %}",
    "{% set n = namespace(k=0) %}{% for i in range(9) if n.k < 3 %}{% set n.k = n.k + i %}{{ i }}"
    "{% endfor %}{% set n.new = 1 %}{{ n['k'], n.new }}",
    "{% for i in 1, 2 %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for i in [1] %}{{ x }}{% endfor %}{% set x = 1 %}",
    "{% for i in [1] %}{{ x }}{% endfor %}{% if 0 %}{% set x = 1 %}{% endif %}",
    "{% set a, b = 1, 2 %}{% set c %} {{ a }}{% set b = 3 %}{% endset %}{{ c, b }}",
    "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }}",
    "{% macro f(n, m=n + 1) %}{% if n %}{{ f(n - 1) }}{% endif %}{{ n, m, y }}{% endmacro %}"
    "{% set y = 0 %}{% for y in [7] %}{{ f(2, m=y) | length }}{{ f(2) }}{% endfor %}",
    "{% set a = 'a' * 2000 + 'b' %}{% set b = a + 'c' %}{{ a + 'd', b, b + b }}",
    "{% if 0 %}{{ 1 | unknown }}{{ 1 is unknown }}{{ s.unknown() }}{% endif %}",
]
BAD_STATEMENTS = [
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}",
    "{% for a, b in [(1, 2, 3)] %}{% endfor %}",
    "{% for a in none %}{% endfor %}",
    "{% set d.b = 1 %}",
    "{% break %}",
    "{% if 1 %}",
    "{% endif %}",
    "{{ 'a }}",
    "{{ (1 }}",
    "{# a",
]


@pytest.mark.parametrize("source", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS)
def test_construct(load, source):
    assert load(source).chat([ASK], **VARIABLES) == theirs(source, [ASK], **VARIABLES)


@pytest.mark.parametrize(
    "source", [f"{{{{ {line} }}}}" for line in BAD_EXPRESSIONS] + BAD_STATEMENTS
)
def test_mistake(load, source):
    with pytest.raises((jinja2.TemplateError, TypeError, ValueError, ArithmeticError, SyntaxError)):
        theirs(source, [ASK], **VARIABLES)
    with pytest.raises(og.Error, match="line 1: "):
        load(source).chat([ASK], **VARIABLES)


def test_every_letter(load):
    """Case, white space and escapes, for letters that are as old as Unicode 3.2."""
    letters = [chr(code) for code in range(0x3100) if chr(code) != "Σ"]
    text = "".join(letter for letter in letters if ucd_3_2_0.category(letter) != "Cn")
    source = "{{ s | upper }}{{ s | lower }}{{ s.split() }}{{ s | tojson(true) }}"
    assert load(source).chat([ASK], s=text) == theirs(source, [ASK], s=text)


def growing(first, step):
    return (
        f"{{% set n = namespace(v={first}) %}}{{% for i in range(300) %}}"
        f"{{% set n.v = {step} %}}{{% endfor %}}{{{{ n.v }}}}"
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n{# \n #}\n{{ raise_exception('No ' ~ 1) }}", "line 4: No 1"),
        ("{% macro f() %}\n{{ u.k }}{% endmacro %}\n{{ f() }}", 'line 2: .*"u", which is undef'),
        ("\n{% if 0 %}{% include 'a' %}{% endif %}", 'line 2: the statement "include" is not'),
        ("{% raw %}{{ '{% endraw %}", 'the statement "raw" is not supported'),
        ("{{ 1 | wordwrap }}", 'the filter "wordwrap" is not supported'),
        ("{{ [1] | map('abs') | list }}", 'the filter "abs" is not supported'),
        ("{{ 1 is escaped }}", 'the test "escaped" is not supported'),
        ("{{ 'a'.zfill(2) }}", 'the method "zfill" is not supported'),
        ("{{ cycler(1) }}", 'the function "cycler" is not supported'),
        ("{{ '%d' % 1 }}", 'formatting with "%" is not supported'),
        ("{{ 9223372036854775807 + 1 }}", "more than 64 bits"),
        ("{% set g = [1] | select %}{{ g | list, g | list }}", "generator twice"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested too deeply"),
        ("{{ 1" + " + 1" * 5000 + " }}", "nested too deeply"),
        ("{% if 1 %}" * 5000, "nested too deeply"),
        ("a" * (2**20 + 1), "longer than 1 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "macros are nested too deeply"),
        ("{% for i in range(9999) %}" * 3 + "{% endfor %}" * 3, "too many steps"),
        (growing("[]", "[n.v]"), "nested too deeply"),
        (growing("'a'", "n.v + n.v"), "too much memory"),
        (growing("[1]", "n.v * 2"), "too much memory"),
        ("{% for i in range(99) %}{{ 'a' * 1000000 }}{% endfor %}", "too much memory"),
    ],
    ids=lambda text: text[:40],
)
def test_refusal(load, source, message):
    with pytest.raises(og.Error, match=message):
        load(source).chat([ASK])


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "deepseekv4_1_flash", "mistral_large_4"])
def test_long_chat(load, name):
    source = TEMPLATES[name].locate().read_bytes().decode()
    messages = [turn("user", "Why? " * 200), turn("assistant", "So. " * 200)] * 300
    assert load(source).chat(messages) == theirs(source, messages)


def test_limits_grow_with_the_chat(load):
    inner = "{% for i in range(2000) %}{% set k = i + 1 %}{% endfor %}"
    source = "{% for m in messages %}" + inner + ".{% endfor %}"
    assert load(source).chat([ASK] * 1000) == "." * 1000


def test_threads(load):
    tokenizer = load(TEMPLATES["qwen3"].locate().read_bytes().decode())
    chats = [[turn("user", str(number))] for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.chat, chats)) == [tokenizer.chat(chat) for chat in chats]
