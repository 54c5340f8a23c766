//! Writes a SQLite file with one table. SQLite itself would double the size of the guest's agent.
//!
//! Page 1 has the schema, page 2 is the table's root, and each further page holds one row.

const PAGE_BYTES: usize = 8192;
const FILE_HEADER_BYTES: usize = 100;
/// A larger row would need overflow pages.
const MAX_ROW_BYTES: usize = PAGE_BYTES - 35;
/// As many as the root page can point at.
const MAX_ROWS: usize = 1000;
const ROOT_PAGE: u32 = 2;
const LEAF: u8 = 0x0d;
const INTERIOR: u8 = 0x05;

pub(crate) enum Value<'a> {
    Null,
    Integer(u32),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// Rows that are too large or too many are left out.
pub(crate) fn database(table: &str, columns: &[String], rows: &[Vec<Value<'_>>]) -> Vec<u8> {
    let records = rows.iter().map(|row| record(row));
    let records = records.filter(|record| record.len() <= MAX_ROW_BYTES);
    let cells = (1..=MAX_ROWS).zip(records);
    let cells = Vec::from_iter(cells.map(|(id, record)| leaf_cell(id, &record)));
    let pages = match &cells[..] {
        [] | [_] => page(&[], None, &cells),
        [all_but_last @ .., _] => {
            let page_of = |id: usize| ROOT_PAGE + id as u32;
            let pointer = |id| [&page_of(id).to_be_bytes()[..], &varint(id)].concat();
            let pointers = Vec::from_iter((1..=all_but_last.len()).map(pointer));
            let mut pages = page(&[], Some(page_of(cells.len())), &pointers);
            pages.extend(cells.chunks(1).flat_map(|cell| page(&[], None, cell)));
            pages
        }
    };
    let statement = format!("CREATE TABLE {table} ({})", columns.join(", "));
    let schema = record(&[
        Value::Text("table"),
        Value::Text(table),
        Value::Text(table),
        Value::Integer(ROOT_PAGE),
        Value::Text(&statement),
    ]);
    let header = file_header(1 + pages.len() / PAGE_BYTES);
    [page(&header, None, &[leaf_cell(1, &schema)]), pages].concat()
}

fn file_header(pages: usize) -> [u8; FILE_HEADER_BYTES] {
    let mut header = [0; FILE_HEADER_BYTES];
    header[..16].copy_from_slice(b"SQLite format 3\0");
    header[16..18].copy_from_slice(&(PAGE_BYTES as u16).to_be_bytes());
    // A rollback journal, no reserved bytes, and the format's fixed payload fractions.
    header[18..24].copy_from_slice(&[1, 1, 0, 64, 32, 32]);
    header[28..32].copy_from_slice(&(pages as u32).to_be_bytes());
    // Schema format 4, and UTF-8.
    header[47] = 4;
    header[59] = 1;
    header
}

/// An interior page has a last child, and a leaf has none.
fn page(prefix: &[u8], last_child: Option<u32>, cells: &[Vec<u8>]) -> Vec<u8> {
    let content = cells.concat();
    let mut offset = PAGE_BYTES - content.len();
    let mut page = prefix.to_vec();
    page.extend([last_child.map_or(LEAF, |_| INTERIOR), 0, 0]);
    page.extend((cells.len() as u16).to_be_bytes());
    page.extend((offset as u16).to_be_bytes());
    page.push(0);
    page.extend(last_child.into_iter().flat_map(u32::to_be_bytes));
    for cell in cells {
        page.extend((offset as u16).to_be_bytes());
        offset += cell.len();
    }
    page.resize(PAGE_BYTES - content.len(), 0);
    page.extend(content);
    page
}

fn leaf_cell(id: usize, record: &[u8]) -> Vec<u8> {
    [&varint(record.len())[..], &varint(id), record].concat()
}

/// For few enough values that the header's length fits in one byte.
fn record(values: &[Value<'_>]) -> Vec<u8> {
    let mut types = Vec::new();
    let mut body = Vec::new();
    for value in values {
        let (serial_type, bytes) = match value {
            Value::Null => (0, &[][..]),
            Value::Integer(number) => (4, &number.to_be_bytes()[..]),
            Value::Text(text) => (13 + 2 * text.len(), text.as_bytes()),
            Value::Blob(bytes) => (12 + 2 * bytes.len(), *bytes),
        };
        types.extend(varint(serial_type));
        body.extend_from_slice(bytes);
    }
    [varint(types.len() + 1), types, body].concat()
}

fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8 & 0x7f];
    while number > 0x7f {
        number >>= 7;
        bytes.insert(0, number as u8 | 0x80);
    }
    bytes
}
