"""The smallest valid PDF, EPUB, DOCX, HTML file and notebook that hold some paragraphs."""

import json
import zipfile


def write_pdf(path, paragraphs):
    """With no paragraphs it has a page but no text, like a scan."""
    stream = "".join(f"BT /F1 9 Tf 20 {760 - 30 * n} Td ({text}) Tj ET\n" for n, text in enumerate(paragraphs))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R /Resources <</Font <</F1 5 0 R>> >> >>",
        f"<< /Length {len(stream)} >>\nstream\n{stream}endstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    content, offsets = "%PDF-1.4\n", ""
    for number, body in enumerate(objects, 1):
        offsets += f"{len(content):010} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n{len(content)}\n%%EOF\n"
    path.write_text(f"{content}xref\n0 6\n0000000000 65535 f \n{offsets}{trailer}")


def html_of(paragraphs):
    body = "".join(f"<p>{text}</p>" for text in paragraphs)
    head = "<head><style>p { color: red }</style><script>var hidden;</script></head>"
    return f'<html xmlns="http://www.w3.org/1999/xhtml">{head}<body>{body}</body></html>'


def write_html(path, paragraphs):
    path.write_text(html_of(paragraphs), encoding="utf-8")


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def write_epub(path, paragraphs):
    container = (
        '<container version="1.0" xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
        '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/></rootfiles></container>'
    )
    package = (
        '<package xmlns="http://www.idpf.org/2007/opf" version="3.0"><metadata/><manifest>'
        '<item id="one" href="one.xhtml" media-type="application/xhtml+xml"/></manifest>'
        '<spine><itemref idref="one"/></spine></package>'
    )
    files = {"mimetype": "application/epub+zip", "META-INF/container.xml": container, "book.opf": package}
    write_zip(path, files | {"one.xhtml": html_of(paragraphs)})


def write_docx(path, paragraphs):
    body = "".join(f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>" for text in paragraphs)
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    write_zip(path, {"word/document.xml": f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>'})


def write_notebook(path, paragraphs):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": [text]} for text in paragraphs]
    path.write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))


WRITERS = {".pdf": write_pdf, ".epub": write_epub, ".docx": write_docx, ".html": write_html, ".ipynb": write_notebook}
