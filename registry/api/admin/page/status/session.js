// Signing in and out. The password is sent once, for a token that can only read the status. An open
// tab therefore never repeats a password that has changed, which would get its user throttled.
import { $, show, showIfAny } from "./dom.js";
import { load, login, remembered, request } from "./server.js";

const SCOPE = "registry:status:view";
const form = $("login");

let renewal = null, signedIn = () => {}, user = null;

export const isLocked = () => login.isLocked;

// A user of an htpasswd file has no colon in its name. Other logins are KIND:NAME.
export const isCertificate = (name) => Boolean(name?.startsWith("certificate:"));
export const isToken = (name) => Boolean(name?.includes(":")) && !isCertificate(name);

export function onSignIn(listener) {
  signedIn = listener;
}

function keep({ token, expires_in }) {
  login.token = token;
  remembered("token", token);
  clearTimeout(renewal);
  renewal = setTimeout(renew, 1000 * expires_in / 3);
}

// If the server refuses, the token is used until it ends.
async function renew() {
  const { token } = login;
  try {
    const reply = await request("token", { params: { scope: SCOPE }, token });
    if (token === login.token) keep(reply);
  } catch (error) {
    if (token === login.token && !(error.status < 500)) renewal = setTimeout(renew, 10000);
  }
}

// A reload leaves nothing on the page that only the user may see.
function signOut(reason) {
  if (!login.token || login.hidesKeptPassword) remembered("hidesKeptPassword", true);
  remembered("token", null);
  remembered("reason", reason);
  login.isLocked = true;
  location.reload();
}

function showForm(reason) {
  show("login-reason", reason);
  showIfAny("login-error");
  $("login-plain").hidden = isSecureContext;
  $("login-cancel").hidden = login.isLocked;
  $("main").hidden = $("sign-in").hidden = true;
  $("image").close();
  form.hidden = false;
  form.username.focus();
}

function closeForm() {
  form.reset();
  form.hidden = true;
}

// The browser may be sending a password of its own, which it remembers from /metrics or from the
// address. Once that is refused, it must not be sent again.
function handleRefusal() {
  if (login.isLocked) return;
  if (login.token || user) return signOut("You were signed out: the login expired, or the password changed.");
  if (!login.hidesKeptPassword) {
    login.hidesKeptPassword = true;
    return signedIn();
  }
  login.isLocked = true;
  showForm(remembered("reason") ?? "This server shows its status only to its users.");
}

export async function identify() {
  const info = await load("api/v1/info");

  user = info.user;
  showIfAny("user", user && `${user}${info.admin ? " (admin)" : ""}`);
  $("sign-out").hidden = !user || isCertificate(user); // only the browser can drop a certificate
  $("sign-in").hidden = !$("sign-out").hidden || !info.has_users;
}

// Shows the views, unless the user has yet to learn that they were signed out.
export function reveal() {
  $("main").hidden = !form.hidden;
  if (remembered("reason")) showForm(remembered("reason"));
  remembered("reason", null);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  showIfAny("login-error");
  try {
    const body = new URLSearchParams([...new FormData(form), ["grant_type", "password"], ["scope", SCOPE]]);
    keep(await request("token", { body }));
    remembered("reason", null);
    login.isLocked = false;
    closeForm();
    signedIn();
  } catch (error) {
    showIfAny("login-error", error.message);
    form.password.select();
  }
});

$("login-cancel").addEventListener("click", () => {
  closeForm();
  $("main").hidden = $("sign-in").hidden = false;
  $("sign-in").focus();
});
$("sign-in").addEventListener("click", () => showForm("A user sees the images that they may pull, and an admin sees everything."));
$("sign-out").addEventListener("click", () => signOut(null));

login.onRefusal = handleRefusal;
login.hidesKeptPassword = Boolean(remembered("hidesKeptPassword"));
login.token = remembered("token");
if (login.token) renew();
