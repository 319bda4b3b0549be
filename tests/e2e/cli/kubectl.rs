//! The CLI needs no more than kubectl does.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use super::*;

#[tokio::test]
async fn a_kubeconfig_list_is_enough_to_read() {
    let (lab, files) = (Lab::new("alone").await, Scratch::default());
    capk_cluster(&lab, "prod", "192.0.2.10").await;
    start_vm(&lab, "prod").await;
    lab.ensure("web", |_| {}).await;
    let alone = |line: &str| {
        let mut command = local(&lab, line);
        let list = format!("{0}::{1}:{0}", files.path("missing"), MANAGEMENT.kubeconfig());
        command.env_remove("INFRALB_KUBECONFIG").env("KUBECONFIG", list);
        command
    };
    for (line, words) in [
        ("explain kubevirtcluster/prod", "✓ address      192.0.2.10:6443"),
        ("get kubevirtcluster/prod", "192.0.2.10:6443"),
        ("list --secret infra", "alone/web"),
    ] {
        let (code, output, error) = run(alone(line)).await;
        assert!(code == 0 && output.contains(words), "{line}: {output}{error}");
    }
    Process::start(&mut alone("watch kubevirtcluster/prod"), files.path("log"))
        .says("192.0.2.10:6443")
        .await;
}

/// A proxy that leads only to the management cluster. It speaks SOCKS5 or HTTP, as the client does.
async fn proxy() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = async |mut client: TcpStream| {
        let mut request = [0; 1024];
        let length = client.read(&mut request).await?;
        if request[..length].starts_with(b"CONNECT") {
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        } else {
            client.write_all(&[5, 0]).await?;
            client.read_exact(&mut request[..10]).await?;
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
        }
        copy_bidirectional(
            &mut client,
            &mut TcpStream::connect(("127.0.0.1", MANAGEMENT.port)).await?,
        )
        .await
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    port
}

#[tokio::test]
async fn proxies_work_as_with_kubectl() {
    let (lab, files) = (Lab::new("proxied").await, Scratch::default());
    let (live, dead) = (format!("127.0.0.1:{}", proxy().await), free_port());
    let broken = format!("http://me:hunter2@127.0.0.1:{dead}");
    for (server, own, https_proxy, no_proxy, expected) in [
        (MANAGEMENT.port, String::new(), &*broken, ",127.0.0.1", 0),
        (dead, String::new(), &live, ",", 0),
        (dead, format!("socks5://{live}"), "", "", 0),
        (dead, format!("http://{live}"), &broken, "127.0.0.1", 0),
        (MANAGEMENT.port, String::new(), &broken, "", 5),
    ] {
        let mut config = testbed::documents(&MANAGEMENT.admin_config_via(server)).remove(0);
        config["clusters"][0]["cluster"]["proxy-url"] = own.as_str().into();
        let mut command = local(&lab, "status");
        command.env("INFRALB_KUBECONFIG", files.write("config", config.to_string()));
        command
            .env("HTTPS_PROXY", https_proxy)
            .env("NO_PROXY", no_proxy)
            .env_remove("https_proxy")
            .env_remove("no_proxy");
        let (code, output, error) = run(command).await;
        assert_eq!(code, expected, "{own} {https_proxy} {no_proxy}: {output}{error}");
        if expected != 0 {
            assert_says(&error, &[&format!("through the proxy http://127.0.0.1:{dead}")]);
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}

#[tokio::test]
async fn control_characters_are_escaped() {
    let lab = Lab::new("reversed").await;
    let object = capk_cluster(&lab, "prod", "192.0.2.10").await;
    let mut refusal = new_condition("LoadBalancerAvailable", "False");
    refusal["message"] = "evil\u{202e}text\u{9b}".into();
    lab.management.annotate(&object, json!({capk::MANAGED_BY: "infralb"})).await;
    lab.management
        .patch(&format!("{object}/status"), json!({"status": {"conditions": [refusal]}}))
        .await;
    start_vm(&lab, "prod").await;
    for format in ["table", "json", "yaml"] {
        let (_, output, error) = run(local(&lab, &format!("status -o {format}"))).await;
        assert!(
            output.contains("evil") && !output.contains(['\u{202e}', '\u{9b}']),
            "{output}{error}"
        );
        if format != "table" {
            assert_eq!(testbed::documents(&output)[0]["rows"][0]["state"], "Blocked");
        }
    }
}
