"""Implements the Language Server Protocol: tracks open files, converts positions and handles each request."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lsprotocol import types as lsp
from pygls import uris
from pygls.lsp.server import LanguageServer

from mpcompile import __version__
from mpcompile.diagnostics import Diagnostic, Span, SpecError
from mpcompile.elaborate import Source
from mpcompile.syntax import ast
from mpcompile.syntax.formatter import format_text
from mpcompile.syntax.parser import normalize_text
from mpcompile.tools.lsp.completion import get_completions
from mpcompile.tools.lsp.document import Document
from mpcompile.tools.lsp.hover import format_signature, get_hover
from mpcompile.tools.lsp.names import Position, find_definition

DEBOUNCE_SECONDS = 0.15
"""The delay between the last edit and the start of linting."""


class Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__("mpcompile", __version__, text_document_sync_kind=lsp.TextDocumentSyncKind.Full)
        self.documents: dict[str, Document] = {}
        self.syntax_trees: dict[str, ast.File] = {}
        """The most recent successfully parsed syntax tree of each open file."""
        self._lint_executor = ThreadPoolExecutor(1)
        self._lint_task: asyncio.Task[None] | None = None

    def refresh_documents(self, changed_uri: str) -> None:
        """Rebuilds all documents from the editor's buffers and schedules linting, starting with `changed_uri`.

        All are linted again because any open file may import the one that changed.
        """
        texts = {x.uri: x.source for x in self.workspace.text_documents.values()}
        sources = {uri: Source(_convert_uri_to_path(uri), normalize_text(text)) for uri, text in texts.items()}
        open_sources = {os.path.realpath(source.file): source for source in sources.values()}
        self.documents = {uri: Document(source, open_sources) for uri, source in sources.items()}
        if changed_uri in self.documents and (syntax := self.documents[changed_uri].syntax):
            self.syntax_trees[changed_uri] = syntax
        if self._lint_task:
            self._lint_task.cancel()
        self._lint_task = asyncio.create_task(
            self._lint_documents(sorted(self.documents, key=lambda uri: uri != changed_uri))
        )

    async def _lint_documents(self, document_uris: list[str]) -> None:
        """Lints each of `document_uris` after the debounce delay, and publishes its diagnostics."""
        await asyncio.sleep(DEBOUNCE_SECONDS)
        for uri in document_uris:
            document, version = self.documents[uri], self.workspace.get_text_document(uri).version
            try:
                diagnostics = await asyncio.get_running_loop().run_in_executor(
                    self._lint_executor, document.compute_diagnostics
                )
            except Exception as error:  # An internal compiler error must not leave stale diagnostics displayed.
                diagnostics = []
                self.window_show_message(lsp.ShowMessageParams(lsp.MessageType.Error, f"mpcompile failed: {error!r}"))
            converted = [self._convert_diagnostic(x, document) for x in diagnostics]
            self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, converted, version))

    def _convert_diagnostic(self, diagnostic: Diagnostic, document: Document) -> lsp.Diagnostic:
        """Returns `diagnostic` as a protocol diagnostic located in `document`.

        A diagnostic in another file is located at the call that led to it, or else at an import.
        """
        labelled_spans = [(diagnostic.span, diagnostic.label or diagnostic.message), *diagnostic.related]
        imports = [x.module.span for x in document.syntax.imports] if document.syntax else []
        imports.sort(key=lambda span: not diagnostic.span.file.endswith(_get_module_path_suffix(span)))
        local_spans = [span for span, _ in labelled_spans if span.file == document.source.file]
        span = [*local_spans, *imports, Span(document.source.file, 1, 1, 1, 1)][0]
        prefix = "" if span is diagnostic.span else f"{os.path.basename(diagnostic.span.file)}:{diagnostic.span.line}: "
        return lsp.Diagnostic(
            range=self.convert_range(span),
            message="\n".join([prefix + diagnostic.message, *(f"{title}: {text}" for title, text in diagnostic.notes)]),
            severity=lsp.DiagnosticSeverity[diagnostic.severity.title()],
            code=diagnostic.code,
            source="mpcompile",
            related_information=[
                lsp.DiagnosticRelatedInformation(self.convert_location(other), label)
                for other, label in labelled_spans
                if other is not span
            ],
        )

    def convert_position(self, lines: list[str], line: int, column: int) -> lsp.Position:
        """Returns the 0-based protocol position, in the client's code units, of the 1-based `line` and `column`."""
        before = "".join(lines[line - 1 : line])[: column - 1]
        return lsp.Position(line - 1, self.workspace.position_codec.client_num_units(before))

    def convert_range(self, span: Span) -> lsp.Range:
        lines = span.text.split("\n")
        return lsp.Range(
            self.convert_position(lines, span.line, span.column),
            self.convert_position(lines, span.end_line, span.end_column),
        )

    def convert_location(self, span: Span) -> lsp.Location:
        open_uris = [uri for uri, document in self.documents.items() if document.source.file == span.file]
        return lsp.Location(open_uris[0] if open_uris else str(uris.from_fs_path(span.file)), self.convert_range(span))

    def resolve_cursor(self, params: Any) -> tuple[Document, Position]:
        """Returns the document and the 1-based position that the request's `params` refer to."""
        document = self.documents[params.text_document.uri]
        line_index, units = min(params.position.line, len(document.lines) - 1), params.position.character
        column = 1
        for character in document.lines[line_index]:
            units -= self.workspace.position_codec.client_num_units(character)
            column += units >= 0
        return document, (line_index + 1, column)


def _convert_uri_to_path(uri: str) -> str:
    """Returns the file system path of `uri`, or `uri` itself for a buffer that was never saved."""
    return uris.to_fs_path(uri) or uri


def _get_module_path_suffix(name: Span) -> str:
    """Returns the ending of the file path of the module whose dotted name has the span `name`."""
    dotted = name.text.split("\n")[name.line - 1][name.column - 1 : name.end_column - 1]
    return os.sep + dotted.replace(".", os.sep) + ".mp"


server = Server()


@server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
@server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
@server.feature(lsp.TEXT_DOCUMENT_DID_SAVE)
def _handle_document_change(params: Any) -> None:
    server.refresh_documents(params.text_document.uri)


@server.feature(lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES)
def _handle_watched_file_change(params: lsp.DidChangeWatchedFilesParams) -> None:
    server.refresh_documents("")


@server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
def _handle_document_close(params: lsp.DidCloseTextDocumentParams) -> None:
    server.syntax_trees.pop(params.text_document.uri, None)
    server.refresh_documents("")
    server.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(params.text_document.uri, []))


@server.feature(lsp.TEXT_DOCUMENT_HOVER)
def _handle_hover(params: lsp.HoverParams) -> lsp.Hover | None:
    if result := get_hover(*server.resolve_cursor(params)):
        return lsp.Hover(
            lsp.MarkupContent(lsp.MarkupKind.Markdown, f"```mp\n{result[0]}\n```"), server.convert_range(result[1])
        )
    return None


@server.feature(lsp.TEXT_DOCUMENT_DEFINITION)
def _handle_definition(params: lsp.DefinitionParams) -> lsp.Location | None:
    span = find_definition(*server.resolve_cursor(params))
    return server.convert_location(span) if span else None


@server.feature(lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions(trigger_characters=[".", '"']))
def _handle_completion(params: lsp.CompletionParams) -> list[lsp.CompletionItem]:
    document, (line, column) = server.resolve_cursor(params)
    suggestions, prefix_length = get_completions(
        document, (line, column), server.syntax_trees.get(params.text_document.uri)
    )
    replaced = lsp.Range(
        *(server.convert_position(document.lines, line, boundary) for boundary in (column - prefix_length, column))
    )
    return [
        lsp.CompletionItem(
            label=x.text.rstrip(),
            kind=lsp.CompletionItemKind[x.item_kind],
            detail=x.detail or None,
            sort_text=f"{rank:04}",
            text_edit=lsp.TextEdit(replaced, x.text),
        )
        for rank, x in enumerate(suggestions)
    ]


@server.feature(lsp.TEXT_DOCUMENT_FORMATTING)
def _handle_formatting(params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit] | None:
    """Returns the edits that format the document, or None if it has a syntax error, which linting reports."""
    uri = params.text_document.uri
    text, lines = server.workspace.get_text_document(uri).source, server.documents[uri].lines
    try:
        result = format_text(text)
    except SpecError:
        return None
    document_range = lsp.Range(lsp.Position(0, 0), server.convert_position(lines, len(lines), len(lines[-1]) + 1))
    return [] if result == text else [lsp.TextEdit(document_range, result)]


@server.feature(lsp.TEXT_DOCUMENT_DOCUMENT_SYMBOL)
def _handle_document_symbol(params: lsp.DocumentSymbolParams) -> list[lsp.DocumentSymbol]:
    syntax = server.documents[params.text_document.uri].syntax
    return [
        lsp.DocumentSymbol(
            name=x.name.name,
            kind=lsp.SymbolKind.Class if x.keyword in ("layer", "model") else lsp.SymbolKind.Function,
            range=server.convert_range(x.span),
            selection_range=server.convert_range(x.name.span),
            detail=format_signature(x),
        )
        for x in (syntax.declarations if syntax else ())
    ]
