"""Tests `mpcompile lsp` in a subprocess, driven over stdio by pygls's client."""

import asyncio
import itertools
import sys
from pathlib import Path

import pytest
from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient
from pygls.uris import to_fs_path

TIMEOUT_SECONDS = 120

BLOCKS = """\
# Doubles its input.
layer Block(width, scale = 2) {
  input h: node[width]
  output y = h * scale
}
"""

SPEC = """\
from blocks import Block as B
from std.aggr import Set2Set

fn half(v) = v / 2

model Net(features, heads = 2) {
  input x: node[features]
  param lin = Linear(features, heads * 3)
  param block = B(6, scale = 3)
  let looped = self_loops(edges)
  update h = block(lin(x))
  update h = reshape(h, [heads, 3])
  message m over looped = half(h[src])
  aggregate 𝒂 = sum(m)
  readout 𝒈, total = mean(𝒂), sum(x)
  output 𝒈
}
"""


class Editor:
    def __init__(self):
        self.loop, self.versions, self.texts, self.published = asyncio.new_event_loop(), itertools.count(), {}, {}
        self.client = LanguageClient("tests", "1")
        self.client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda x: self.published.update({x.uri: x}))
        self.wait_for_result(self.client.start_io(sys.executable, "-m", "mpcompile", "lsp"))
        self.wait_for_result(self.client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities())))
        self.client.initialized(lsp.InitializedParams())

    def wait_for_result(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, TIMEOUT_SECONDS))

    def set_text(self, uri, text):
        """Sends `text` as the content of `uri`, opening the document if necessary."""
        version = next(self.versions)
        if uri in self.texts:
            change = lsp.TextDocumentContentChangeWholeDocument(text)
            document = lsp.VersionedTextDocumentIdentifier(version, uri)
            self.client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))
        else:
            item = lsp.TextDocumentItem(uri, "mp", version, text)
            self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        self.texts[uri] = text, version

    def close_document(self, uri):
        del self.texts[uri]
        self.client.text_document_did_close(lsp.DidCloseTextDocumentParams(lsp.TextDocumentIdentifier(uri)))

    def wait_for_diagnostics(self, uri):
        """Returns the next diagnostics that the server publishes for the current text of `uri`."""

        async def wait_for_publication():
            self.published.pop(uri, None)
            version = self.texts[uri][1] if uri in self.texts else None
            while uri not in self.published or self.published[uri].version != version:
                await asyncio.sleep(0.01)

        self.wait_for_result(wait_for_publication())
        return list(self.published[uri].diagnostics)

    def locate_cursor(self, uri, marked):
        """Returns the request parameters for the cursor in `marked`, a substring of the text with `|` at the cursor."""
        text = self.texts[uri][0]
        lines = text[: text.index(marked.replace("|", "")) + marked.index("|")].split("\n")
        position = lsp.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)
        return {"text_document": lsp.TextDocumentIdentifier(uri), "position": position}

    def request_hover(self, uri, marked):
        result = self.wait_for_result(
            self.client.text_document_hover_async(lsp.HoverParams(**self.locate_cursor(uri, marked)))
        )
        return result and result.contents.value.split("\n")[1:-1]

    def request_definition(self, uri, marked):
        return self.wait_for_result(
            self.client.text_document_definition_async(lsp.DefinitionParams(**self.locate_cursor(uri, marked)))
        )

    def request_completion(self, uri, marked):
        result = self.wait_for_result(
            self.client.text_document_completion_async(lsp.CompletionParams(**self.locate_cursor(uri, marked)))
        )
        return {item.label: item for item in result}

    def request_formatting(self, uri):
        params = lsp.DocumentFormattingParams(lsp.TextDocumentIdentifier(uri), lsp.FormattingOptions(4, False))
        return self.wait_for_result(self.client.text_document_formatting_async(params))


@pytest.fixture(scope="module")
def editor():
    editor = Editor()
    yield editor
    editor.wait_for_result(editor.client.shutdown_async(None))
    editor.client.exit(None)
    editor.wait_for_result(editor.client.stop())
    editor.loop.close()


@pytest.fixture
def uri(editor, tmp_path):
    """Yields the URI of an unsaved document that holds `SPEC`, in a directory with blocks.mp."""
    directory = tmp_path / "my spécs"
    directory.mkdir()
    (directory / "blocks.mp").write_text(BLOCKS)
    editor.set_text(uri := (directory / "net.mp").as_uri(), SPEC)
    yield uri
    for open_uri in list(editor.texts):
        editor.close_document(open_uri)


def get_range_text(text, range):
    """Returns the part of `text` in the single-line protocol `range`, whose offsets are UTF-16 code units."""
    line = text.split("\n")[range.start.line].encode("utf-16-le")
    return line[2 * range.start.character : 2 * range.end.character].decode("utf-16-le")


def test_diagnostics_follow_the_unsaved_text(editor, uri):
    assert editor.wait_for_diagnostics(uri) == []
    editor.set_text(uri, text := SPEC.replace("sum(x)", "summ(x)").replace("\n", "\r\n"))
    [error] = editor.wait_for_diagnostics(uri)
    assert (error.code, get_range_text(text, error.range)) == ("unknown-name", "summ")
    assert error.severity == lsp.DiagnosticSeverity.Error and "did you mean `sum`?" in error.message
    editor.set_text(uri, SPEC.replace("sum(m)", "first(m)"))
    assert [x.code for x in editor.wait_for_diagnostics(uri)] == ["order-dependent"]
    editor.set_text(uri, SPEC.replace("v / 2", "v /").replace("let ", "lett "))
    assert [(x.code, x.range.start.line) for x in editor.wait_for_diagnostics(uri)] == [
        ("syntax", 3),
        ("syntax", 9),
    ]
    editor.close_document(uri)
    assert editor.wait_for_diagnostics(uri) == []


def test_an_imported_file_is_read_from_its_buffer_and_its_errors_show_in_the_importer(editor, uri):
    blocks = uri.replace("net.mp", "blocks.mp")
    editor.set_text(blocks, BLOCKS.replace("h * scale", "h * scal"))
    [error] = editor.wait_for_diagnostics(uri)
    assert get_range_text(SPEC, error.range) == "block(lin(x))" and error.message.startswith(
        "blocks.mp:4: `scal` is not"
    )
    assert error.related_information[0].location.uri == blocks
    editor.set_text(blocks, "layer")
    assert [get_range_text(SPEC, x.range) for x in editor.wait_for_diagnostics(uri)] == ["blocks"]
    editor.close_document(blocks)
    assert editor.wait_for_diagnostics(uri) == []


def test_untitled_buffer_is_supported(editor, uri):
    editor.set_text("untitled:1", "layer A {\n  input x: node[2]\n  input w: edge\n  output x\n}")
    [warning] = editor.wait_for_diagnostics("untitled:1")
    assert (warning.code, warning.severity) == ("unused-input", lsp.DiagnosticSeverity.Warning)
    assert editor.request_definition("untitled:1", "output |x").uri == "untitled:1"


HOVERS = {
    "input |x": "x: node[16]",
    "reshape(|h": "h: node[6]",
    "update |h = reshape": "h: node[2, 3]",
    "half(|h[src])": "h: node[2, 3]",
    "sum(|m)": "m: self_loops(edges)[2, 3]",
    "over |looped": "looped: node -> node  # self_loops(edges)",
    "𝒈, |total": "total: graph[16]",
    "output |𝒈": "g: graph[2, 3]",
}


def test_hover_shows_domain_and_shape(editor, uri):
    assert {marked: editor.request_hover(uri, marked) for marked in HOVERS} == {
        marked: [description, "# in Net with features = 16"] for marked, description in HOVERS.items()
    }


def test_hover_describes_declarations_and_builtins(editor, uri):
    expected = ["# Doubles its input.", "layer Block(width, scale = 2)", "  input h: node[width]"]
    assert editor.request_hover(uri, "= |B(6") == expected
    assert editor.request_hover(uri, "(|lin(x)") == ["param lin = Linear(features, heads * 3)"]
    assert editor.request_hover(uri, "[|heads, 3]") == ["heads = 2"]
    assert editor.request_hover(uri, "|reshape") == ["# built in", "reshape(x, shape)"]
    assert editor.request_hover(uri, "agg|regate") is None


def test_hover_works_in_a_spec_with_errors(editor, uri):
    editor.set_text(uri, SPEC.replace("sum(m)", "sum(m").replace("half(h", "halve(h"))
    assert editor.request_hover(uri, "update |h = reshape")[0] == "h: node[2, 3]"
    editor.set_text(uri, "model M {\n  input pos: node point[3]\n  let r = norm(pos)\n  let")
    assert (editor.request_hover(uri, "norm(|pos"), editor.request_hover(uri, "let |r")) == (
        ["pos: node point[3]"],
        ["r: node"],
    )


DEFINITIONS = {
    "= |B(6": ("blocks.mp", "layer Block(", "Block"),
    "import |Block": ("blocks.mp", "layer Block(", "Block"),
    "from |blocks": ("blocks.mp", "# Doubles", ""),
    "|scale = 3": ("blocks.mp", "layer Block(", "scale"),
    "import |Set2Set": ("learned.mp", "aggregator Set2Set(", "Set2Set"),
    "= |Linear": ("prelude.mp", "layer Linear(", "Linear"),
    "= |half": ("net.mp", "fn half", "half"),
    "reshape(|h": ("net.mp", "  update h = block", "h"),
    "sum(|x)": ("net.mp", "  input x", "x"),
    "node[|features]": ("net.mp", "model Net", "features"),
    "output |𝒈": ("net.mp", "  readout", "𝒈"),
}


def test_definitions_across_imports(editor, uri):
    for marked, (file, line, name) in DEFINITIONS.items():
        result = editor.request_definition(uri, marked)
        path = Path(to_fs_path(result.uri))
        text = SPEC if result.uri == uri else path.read_text("utf-8")
        assert (path.name, get_range_text(text, result.range)) == (file, name), marked
        assert text.split("\n")[result.range.start.line].startswith(line), marked
    assert editor.request_definition(uri, "|sum(m)") is None


COMPLETIONS = [
    ("  let q = re|", {"relu", "reshape", "Linear", "B", "half", "x", "looped", "heads"}, {"m", "v", "let"}),
    ("  let q = B(4, sc|", {"scale =", "x"}, {"m"}),
    ("  ag|", {"aggregate", "let"}, {"relu", "layer"}),
    ("  input w: |", {"edge", "int"}, {"relu"}),
    ('  @allow("tie-|', {"tie-order"}, {"syntax", "relu"}),
    ("  # re|", set(), {"relu"}),
]


def test_completion_on_an_unfinished_line(editor, uri):
    for line, present, absent in COMPLETIONS:
        editor.set_text(uri, SPEC.replace("  update h = block", line.replace("|", "") + " \n  update h = block"))
        result = editor.request_completion(uri, f"edges)\n{line}").keys()
        assert present <= result and not absent & result, line


def test_completion_of_imports(editor, uri):
    editor.set_text(uri, text := "from std.a\nfrom blocks import \nfrom std.aggr import (\n  Set2Set, Su\n")
    result = editor.request_completion(uri, "from std.a|")
    assert {"std.aggr", "std.conv", "blocks"} <= result.keys()
    assert get_range_text(text, result["std.aggr"].text_edit.range) == "std.a"
    assert editor.request_completion(uri, "blocks import |")["Block"].detail == "layer Block(width, scale = 2)"
    assert "SumAggregation" in editor.request_completion(uri, ", Su|")


def test_formatting(editor, uri):
    assert list(editor.request_formatting(uri)) == []
    editor.set_text(uri, "fn f=1\nfn g(𝒂)=𝒂")
    [edit] = editor.request_formatting(uri)
    assert edit == lsp.TextEdit(lsp.Range(lsp.Position(0, 0), lsp.Position(1, 11)), "fn f = 1\nfn g(𝒂) = 𝒂\n")
    editor.set_text(uri, "fn f=")
    assert editor.request_formatting(uri) is None


def test_document_symbols(editor, uri):
    params = lsp.DocumentSymbolParams(lsp.TextDocumentIdentifier(uri))
    symbols = editor.wait_for_result(editor.client.text_document_document_symbol_async(params))
    assert [x.detail for x in symbols] == ["fn half(v)", "model Net(features, heads = 2)"]
