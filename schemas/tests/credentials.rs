//! Credentials are stripped wherever they stand, and nothing else is.

use std::collections::BTreeMap;

use commtrace_schemas::credentials::{WITHHELD, strip};
use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::{End, Entry, Frame, Note, Process, Rank, Record, Run, Stack, Trace, jsonl};

/// Made up here, so that no scanner takes this file for a leak.
fn random(len: usize) -> String {
    "q7ZrT2mXw9LbK4vNc8YdH3sJp6Ff1GaUe5Ro0WiB".chars().cycle().take(len).collect()
}

fn hash() -> String {
    "3f9a0c71be".repeat(4)
}

fn message(text: &str) -> String {
    let mut record = Record::Note(Note { text: text.to_owned() });
    strip(&mut record);
    let Record::Note(note) = record else { unreachable!() };
    note.text
}

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn label(name: &str, value: &str) -> String {
    let mut record = Record::Run(Run { labels: map(&[(name, value)]), ..Run::default() });
    strip(&mut record);
    let Record::Run(run) = record else { unreachable!() };
    run.labels[name].clone()
}

/// `{}` stands for the credential.
fn assert_stripped(template: &str, secret: &str) {
    let expected = template.replace("{}", WITHHELD);
    assert_eq!(message(&template.replace("{}", secret)), expected);
    assert_eq!(message(&expected), expected);
}

#[test]
fn a_login_is_stripped_and_its_host_kept() {
    for login in ["ann:hunter2", "ann:p@ss:w0rd", "ann:a/b#c", "ann%40example.org:1234", "ännchen:geheim€"] {
        assert_stripped("cannot reach 'https://{}@store.example:443/a?b=1'", login);
        assert_stripped("redis://{}@a:1,redis://{}@[::1]:2", login);
    }
    assert_stripped("git+https://{}@example.org/a.git@main", "opensesame");
    assert_stripped("redis://{}@cache", ":hunter2");
    assert_stripped("connect({}@db.example:5432) failed", "ann:hunter2");
    assert_stripped("proxy={}@10.0.0.1", "ann:p@ss");
}

#[test]
fn a_value_with_a_secrets_name_is_stripped() {
    for template in [
        "api_key={}",
        "env: WANDB_API_KEY={} HOME=/root",
        "PGPASSWORD = {}",
        "{'password': '{}', 'user': 'ann'}",
        r#"{\"clientSecret\": \"{}\"}"#,
        "Command 'train.py --hf-token {} --lr 1' failed",
        "GET https://example.org/a?X-Amz-Signature={}&page=2",
        "https://example.org/a?page=2&token={}",
        "Authorization: Bearer {}",
        "headers={'Authorization': 'Basic {}'}",
        "sent Bearer {} in vain",
        "bad password: {}",
        "Config(db_pass='{}', port=5)",
    ] {
        assert_stripped(template, "hunter2");
    }
    assert_stripped("password='{}'", "two words");
    assert_stripped("key={}", &random(16));
    assert_stripped("-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY----- is bad", "\nabc/def\nghi\n");
}

#[test]
fn a_word_with_a_tokens_shape_is_stripped() {
    let issued = ["hf_", "sk-proj-", "ghp_", "xoxb-12-34-"].map(|prefix| format!("{prefix}{}", "abcdefgh".repeat(3)));
    let others = [
        format!("AKIA{}", "ABCDEFGH".repeat(2)),
        format!("eyJ{0}.{0}.{0}", random(20)),
        format!("{0}/{0}+{0}==", random(20)),
        random(24),
        hash(),
    ];
    for token in issued.iter().chain(&others) {
        assert_stripped("ValueError: 401 for {}. Try again", token);
        assert_stripped("at commit 5, the login with key '{}' failed", token);
    }
    assert_stripped("the token is {}", "tok_9f8e7d6c5b4a3928");
    assert_stripped("the run of this group was refused {}", &random(24));
    assert_stripped("POST https://hooks.example/services/T1/{}", &random(24));
}

#[test]
fn ordinary_messages_stay_as_they_are() {
    let (hash, random) = (hash(), random(52).to_lowercase());
    for text in [
        "DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled system error",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=87749, OpType=_ALLGATHER_BASE, Timeout(ms)=600000)",
        "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4412",
        "KeyError: 'model.layers.0.self_attn.k_proj.weight'; Missing key: model.layers.10.mlp.weight",
        "retrieving ncclUniqueId from [0] via c10d key-value store by key '0', key=/default_pg/0//cuda//0",
        "max_tokens=4096 pad_token='<pad>' eos_token=endoftext num_key_value_heads=8 tokenizer=llama token=7",
        "the backward pass: failed at Unexpected token: foo, with password=None",
        "Invalid credentials: please log in, or pass a Bearer token",
        "Qwen2VLForConditionalGeneration has no hf_hub_download_timeout in Llama-3.1-8B-Instruct-lr3e-4",
        "_ZN4c10d16ProcessGroupNCCL8WorkNCCL4waitEl in ncclDevKernel_AllReduce_Sum_bf16_RING_LL on cuda:0@node7",
        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1",
        "git@example.org:a/b.git, ann@example.org, https://example.org:8080/@ann, torch:2.11@sha256:ab12",
        "GPU-5f2c1a9e-77b0-4c1d-9e3a-0b1c2d3e4f5a is lost. Größe → 3",
        &format!("no file /cache/models--a--b/snapshots/{hash}/config.json or /tmp/torchinductor/c7/{random}.py"),
        &format!("commit {hash} is not {hash}; process group {hash}; v2.1-4-g{hash}"),
    ] {
        assert_eq!(message(text), text);
    }
}

#[test]
fn a_label_goes_by_its_name_and_its_value() {
    for name in ["api_key", "API-KEY", "apiKey", "token", "HF_TOKEN", "db.password", "secret", "db_pass", "auth"] {
        assert_eq!(label(name, "opensesame"), WITHHELD, "{name}");
    }
    assert_eq!([label("key", &hash()), label("note", &random(30))], [WITHHELD; 2]);
    assert_eq!(label("data", "s3://ann:hunter2@bucket/a"), format!("s3://{WITHHELD}@bucket/a"));
    let (hash, id) = (hash(), random(26));
    let kept = [("commit", &*hash), ("base", &hash), ("run_id", &id), ("tokens", "4096"), ("sort_key", "step_time")];
    for (name, value) in kept.into_iter().chain([("pad_token", "endoftext"), ("pass", "2"), ("author", "annabel")]) {
        assert_eq!(label(name, value), value);
    }
}

#[test]
fn a_long_text_of_names_and_marks_is_read_to_its_end() {
    for piece in ["key=", "key='", "a:b@", "://", "hf_", "PRIVATE KEY-----END", "\"", "ü:"] {
        let found = message(&format!("{}\n https://ann:hunter2@example.org", piece.repeat(1000)));
        assert!(!found.contains("hunter2"), "{piece}");
    }
}

fn leaky() -> (Run, Vec<Record>) {
    let url = "https://ann:hunter2@example.org/a.py";
    let frames = vec![Frame { file: url.into(), ..Frame::default() }];
    let settings = map(&[
        ("NCCL_X_PASS", "hunter2"),
        ("NCCL_SOCKET_MAGIC", "hunter2"),
        ("NCCL_COMM_ID", "ann:hunter2@node:1"),
        ("NCCL_ALGO", "allreduce:tree,ring"),
    ]);
    let records = vec![
        Process { settings: settings.into(), ..Process::default() }.into(),
        Stack { frames: frames.clone(), ..Stack::default() }.into(),
        Note { text: url.to_owned() }.into(),
        End { exception: Some(url.to_owned()), traceback: frames, ..End::default() }.into(),
    ];
    (Run { world_size: 1, labels: map(&[("api_key", "hunter2")]), ..Run::default() }, records)
}

fn leaks(trace: &Trace) -> usize {
    let mut text = Vec::new();
    jsonl::write(trace, &mut text).unwrap();
    String::from_utf8(text).unwrap().matches("hunter2").count()
}

#[test]
fn no_credential_reaches_a_shard() {
    let (folder, (run, records)) = (tempfile::tempdir().unwrap(), leaky());
    let mut writer = ShardWriter::create(folder.path(), &run, Rank(0)).unwrap();
    records.iter().for_each(|record| writer.append(None, record).unwrap());
    assert!(!std::fs::read(writer.path()).unwrap().windows(7).any(|bytes| bytes == b"hunter2"));
    let entries = Trace::open(folder.path(), None).unwrap().read_rank(Rank(0));
    let Record::Process(process) = &entries[0].record else { panic!("{entries:?}") };
    let expected = map(&[
        ("NCCL_X_PASS", WITHHELD),
        ("NCCL_SOCKET_MAGIC", WITHHELD),
        ("NCCL_COMM_ID", &format!("{WITHHELD}@node:1")),
        ("NCCL_ALGO", "allreduce:tree,ring"),
    ]);
    assert_eq!(*process.settings, expected);
}

#[test]
fn a_stored_trace_opens_whole_and_is_analysed_without_its_credentials() {
    let (run, records) = leaky();
    let ranks = BTreeMap::from([(Rank(0), records.into_iter().map(Entry::untimed).collect())]);
    let stored = Trace::from_records(run, Vec::new(), ranks);
    assert_eq!((leaks(&stored), leaks(&stored.cleaned())), (8, 0));
}
