//! What users pass for a token, a name or a pattern.
#![no_main]

use cudashare::Kind;
use cudashare::wire::{EntryId, Name, Pattern, PeerId, Token, TokenOrName, decode_text};
use cudashare_fuzz::{check_refusal, sow};

libfuzzer_sys::fuzz_target!(init: sow("token", seeds()), |bytes: &[u8]| {
    check_source(bytes);
    if let Some(at) = bytes.iter().position(|&byte| byte == 0) {
        check_pattern(&bytes[..at], &bytes[at + 1..]);
    }
});

/// As editors and shells save a line.
fn saved(line: &str) -> [Vec<u8>; 4] {
    let marked = format!("\u{feff}{line}\r\n");
    [
        line.into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

fn seeds() -> Vec<Vec<u8>> {
    let entry = EntryId { owner: PeerId([7; 16]), index: 3, generation: 9 };
    let token = Token { entry, directory: 5 }.text();
    let quoted = format!("'{token}'");
    [&token, &quoted, "kamera/bäck", "cam*/*t\0camera/left"].into_iter().flat_map(saved).collect()
}

fn check_source(bytes: &[u8]) {
    let (source, as_name) = (TokenOrName::parse(bytes), Name::parse(bytes));
    let line = match &source {
        Ok(TokenOrName::Token(token)) => {
            assert!(as_name.is_err());
            assert_eq!(TokenOrName::token(bytes).unwrap(), *token);
            token.text()
        }
        Ok(TokenOrName::Name(name)) => {
            assert_eq!(as_name.unwrap(), *name);
            assert_eq!(Pattern::parse(bytes).unwrap().exact(), Some(name));
            check_refusal(&TokenOrName::token(bytes).unwrap_err(), &[Kind::BadToken]);
            assert!((1..=200).contains(&name.as_str().len()));
            assert!(!name.to_string().contains(char::is_control));
            assert!(name.file("value").bytes().all(|c| c == b'-' || c.is_ascii_alphanumeric()));
            name.as_str().into()
        }
        Err(error) => {
            check_refusal(&as_name.unwrap_err(), &[Kind::InvalidArgument]);
            return check_refusal(error, &[Kind::BadToken, Kind::Protocol]);
        }
    };
    for bytes in saved(&line) {
        assert_eq!(TokenOrName::parse(&bytes).ok().as_ref(), source.as_ref().ok());
    }
    if let Some(id) = decode_text(bytes).ok().and_then(|text| PeerId::parse(&text)) {
        assert_eq!(PeerId::parse(&id.to_string()), Some(id));
    }
}

fn check_pattern(pattern: &[u8], name: &[u8]) {
    match (Pattern::parse(pattern), Name::parse(name), str::from_utf8(pattern)) {
        (Ok(parsed), Ok(name), Ok(text)) => {
            let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            assert_eq!(parsed.matches(&name), matches(text, name.as_str()));
        }
        (Err(error), ..) => check_refusal(&error, &[Kind::InvalidArgument]),
        _ => {}
    }
}

/// A second matcher: which beginnings of the name each beginning of the pattern stands for.
fn matches(pattern: &str, name: &str) -> bool {
    let mut ends = vec![0];
    for wanted in pattern.bytes() {
        let step = |&end: &usize| (name.as_bytes().get(end) == Some(&wanted)).then_some(end + 1);
        ends = match (wanted, ends.first()) {
            (b'*', Some(&first)) => (first..=name.len()).collect(),
            _ => ends.iter().filter_map(step).collect(),
        };
    }
    ends.contains(&name.len())
}
