use super::*;
use crate::admission::Limit;

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Config::load(file.path())
        .map_err(|error| format!("{error:#}").replace(file.path().to_str().unwrap(), "FILE"))
}

#[test]
fn a_file_from_windows_reads_like_any_other() {
    let config = load("\u{feff}[[gate]]\r\nname = \"注文\"\r\nport = 5432\r\nlimit = 8").unwrap();
    let gate = &config.gates[0];
    assert_eq!(
        (gate.name(), gate.port(), gate.policy().limit),
        ("注文", 5432, Limit::Fixed(8.try_into().unwrap()))
    );
    assert_eq!(config.metrics_listen.to_string(), "127.0.0.1:18289");
}

#[test]
fn mistakes_name_their_line_and_cause() {
    let gate = "[[gate]]\nname = \"a\"\nport = 1\n";
    for (rest, expected) in [
        ("limt = 2", "FILE, line 4: unknown field `limt`"),
        (
            "limit = 0",
            "FILE, line 4: invalid value: integer `0`, expected a limit of \"auto\" or a number from 1",
        ),
        ("limit = \"many\"", "FILE, line 4: invalid value: string \"many\", expected a limit"),
        ("[[gate]]\nname = \"a\"\nport = 2", "FILE, line 5: two gates are named \"a\""),
        ("[[gate]]\nname = \"b\"\nport = 1", "FILE, line 6: gate \"a\" has port 1 already"),
        (
            "[[gate]]\nname = \"b\"\nport = 70000",
            "FILE, line 6: port must be from 1 to 65535, not 70000",
        ),
        ("[[gate]]\nname = \"\\u001b[2J\"\nport = 2", "FILE, line 5: a name must have"),
        ("[[gate]]\nport = 2", "FILE, line 4: missing field `name`"),
        ("\"\\u001b\" = 2", "FILE, line 4: unknown field ` `"),
    ] {
        let error = load(format!("{gate}{rest}")).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_pasted_space_or_quote_is_named() {
    for (line, code) in [
        ("port =\u{a0}1", "U+00A0"),
        ("\u{3000}port = 1", "U+3000"),
        ("mode = “observe”", "U+201C"),
    ] {
        let error = load(format!("[[gate]]\nname = 'a'\n{line}\n")).unwrap_err();
        assert!(error.starts_with("FILE, line 3") && error.contains(code), "{error}");
    }
    let error = load("[[gate]]\nname = 'a’s'\nport = 0 # it’s wrong").unwrap_err();
    assert!(!error.contains("U+"), "{error}");
}

#[test]
fn what_is_no_config_is_refused() {
    assert_eq!(load(b"\xff\xfe[\0").unwrap_err(), "FILE is not UTF-8; save it as that");
    assert!(Config::load(Path::new("/dev/zero")).unwrap_err().to_string().contains("1 MiB"));
}

#[test]
fn mistakes_in_a_class_name_their_line_and_cause() {
    let class = "[[gate]]\nname = \"a\"\nport = 1\n[[gate.class]]\nname = \"c\"\n";
    for (rest, expected) in [
        ("", "line 5: class \"c\" matches nobody"),
        ("from = [\"10.0.0/8\"]", "line 6: \"10.0.0/8\" is not an address"),
        ("cgroups = [\"a/../..\"]", "line 6: \"a/../..\" must be a path below the cgroup root"),
        ("shapes = ['select 1']", "line 6: a shape is 8 hex digits"),
        ("tags = ['export']", "line 6: \"export\" is not a tag"),
        (&format!("users = ['{}']", "é".repeat(32)), "line 6: the server cuts names to 63 bytes"),
        (
            "users = ['a']\nwait = 'patient'\nrefuse = 'statements'",
            "line 5: class \"c\" is never refused",
        ),
        ("priority = 101", "line 6: priority must be from 0 to 100"),
        (
            "from = [\"::1\"]\nwait = \"bypass\"\nelastic = true",
            "line 5: class \"c\" cannot be both",
        ),
    ] {
        let error = load(format!("{class}{rest}")).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn networks_and_cgroups_are_read_as_people_write_them() {
    let class = "name = 'c'\nfrom = ['10.0.5.7/24', '10.1.1.1', '::1']\ncgroups = ['/system.slice/a.service/']";
    let config = load(format!("[[gate]]\nname = 'a'\nport = 1\n[[gate.class]]\n{class}")).unwrap();
    let class = &config.gates[0].classes[0];
    let networks: Vec<_> = class.networks().map(|network| network.to_string()).collect();
    assert_eq!(networks, ["::ffff:10.0.5.0/120", "::ffff:10.1.1.1/128", "::1/128"]);
    assert!(class.cgroups().eq([Path::new("system.slice/a.service")]));
}

#[test]
fn tunables_are_set_with_or_without_quotes() {
    let mut gate = GateConfig::for_port(NonZeroU16::MIN);
    for (key, value) in
        [("mode", "observe"), ("target", "\"5ms\""), ("limit", "7"), ("newest_first", "false")]
    {
        gate.set(key, value).unwrap();
    }
    let file =
        "[[gate]]\nname='main'\nport=1\nmode='observe'\ntarget='5ms'\nlimit=7\nnewest_first=false";
    assert_eq!(gate.policy(), load(file).unwrap().gates[0].policy());
    assert!(
        gate.set("limit", "0")
            .unwrap_err()
            .to_string()
            .starts_with("cannot set limit: invalid value")
    );
    assert!(gate.set("port", "2").unwrap_err().to_string().contains("the keys are mode"));
}

#[test]
fn usual_slips_come_with_a_remedy() {
    let gate = "[[gate]]\nname = 'a'\nport = 1\n";
    for (text, remedy) in [
        (
            "[gate]\nname = 'a'\nport = 1".into(),
            "line 1: there may be several of these, so write double",
        ),
        (format!("{gate}[gate.class]\nname = 'c'"), "line 4: there may be several"),
        (format!("{gate}target = 20"), "with its unit as in \"20ms\", not 20"),
        (format!("{gate}[[gate.class]]\nname = 'c'\nfrom = '::1'"), "put it in square brackets"),
        ("metrics_listen = ':9100'".into(), "write \"127.0.0.1:18289\""),
        ("metrics_listen = 9100".into(), "write \"127.0.0.1:18289\""),
    ] {
        let error = load(&text).unwrap_err();
        assert!(error.contains(remedy), "{error}");
    }
    let config = load("metrics_listen = 'localhost:9100'").unwrap();
    assert_eq!(config.metrics_listen.to_string(), "127.0.0.1:9100");
}

fn with_classes(matchers: &[&str]) -> Config {
    let class = |(at, matcher)| format!("[[gate.class]]\nname = 'c{at}'\n{matcher}\n");
    let classes: String = matchers.iter().enumerate().map(class).collect();
    load(format!("[[gate]]\nname = 'a'\nport = 1\n{classes}")).unwrap()
}

#[test]
fn a_shadowed_class_is_warned_of() {
    let (wide, narrow) = ("from = ['10.0.0.0/8']", "from = ['10.0.5.0/24']");
    assert!(with_classes(&[wide, narrow]).warnings[0].ends_with(
        "line 8: class \"c1\" matches nobody, because \"c0\" comes first and takes 10.0.5.0/24; \
         move \"c1\" above it"
    ));
    assert_eq!(with_classes(&[narrow, wide]).warnings, [""; 0]);
    assert_eq!(with_classes(&["cgroups = ['a/b']", "cgroups = ['a/bc', 'a']"]).warnings, [""; 0]);
    for (matchers, expected) in [
        (&["from = ['10.0.0.0/9']", "from = ['10.128.0.0/9']", wide][..], "nobody, because \"c1\""),
        (&["users = ['a']", "users = ['a']\ndatabases = ['a']"], "never gets user \"a\", because"),
        (&["from = ['::/0']", narrow], "matches nobody"),
        (&["cgroups = ['a']", "cgroups = ['a/b', 'c']"], "never gets a/b, because \"c0\""),
    ] {
        let warnings = with_classes(matchers).warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(expected)), "{warnings:?}");
    }
}

#[test]
fn changes_are_told_and_can_be_set_again() {
    let old = with_classes(&["from = ['::1']", "from = ['::2']"]).gates.remove(0);
    let mut new = with_classes(&["from = ['::3']"]).gates.remove(0);
    for (key, value) in [("mode", "observe"), ("target", "1500us"), ("limit", "auto")] {
        new.set(key, value).unwrap();
    }
    assert_eq!(
        old.describe_changes_to(&new),
        [
            "a: mode is now observe (was enforce)",
            "a: target is now 1ms 500us (was 20ms)",
            "a: class \"c0\" changed",
            "a: class \"c1\" removed"
        ]
    );
    let mut again = old.clone();
    old.changes_to(&new).for_each(|change| again.set(change.key, &change.new).unwrap());
    assert_eq!(again.policy(), new.policy());
}

#[test]
fn names_tags_and_shapes_are_read_as_people_write_them() {
    let config =
        with_classes(&["users = ['Отчёты']\ntags = [\"route='/a=b'\"]\nshapes = ['5F2C81D0']"]);
    let names = Vec::from_iter(config.gates[0].classes[0].names());
    assert_eq!(names, ["user \"Отчёты\"", "tag \"route=/a=b\"", "shape 5f2c81d0"]);
}

#[test]
fn a_class_refuses_as_its_gate_does_unless_it_says_otherwise() {
    use Refuse::{Connections, Statements};
    let settings = ["", "refuse = 'statements'", "refuse = 'connections'", "wait = 'bypass'"];
    let classes = settings.map(|setting| format!("users = ['a']\n{setting}"));
    let mut gate = with_classes(&classes.each_ref().map(String::as_str)).gates.remove(0);
    let all = |gate: &GateConfig| Vec::from_iter(gate.classes.iter().map(|it| gate.refuse_in(it)));
    assert_eq!(all(&gate), [Connections, Statements, Connections, Connections]);
    gate.set("refuse", "statements").unwrap();
    assert_eq!(all(&gate), [Statements, Statements, Connections, Connections]);
}

#[test]
fn settings_for_sql_servers_are_warned_of_under_another_protocol() {
    for (protocol, warnings) in [("postgres", 0), ("redis", 1)] {
        for setting in ["refuse='statements'", "max_connections=100"] {
            let gate = format!("[[gate]]\nname='a'\nport=1\nprotocol='{protocol}'\n{setting}");
            assert_eq!(load(gate).unwrap().warnings.len(), warnings);
        }
    }
}
