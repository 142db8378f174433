// Usage: node server.js OPC_PORT CONTROL_PORT, in a directory for its certificates and journal.
// Each POST to the control port is one command. Commands are journalled, so the state survives a restart.
import dns from "node:dns";
import { appendFileSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

// node-opcua resolves the machine's host name, which must not reach a name server.
dns.lookup = (_name, options, callback = options) =>
  options.all ? callback(null, [{ address: "127.0.0.1", family: 4 }]) : callback(null, "127.0.0.1", 4);
dns.lookupService = (_address, _port, callback) => callback(null, "localhost", "");
const opcua = await import("node-opcua");

const [port, controlPort] = process.argv.slice(2).map(Number);
const certificates = new opcua.OPCUACertificateManager({ rootFolder: "pki" });
const server = new opcua.OPCUAServer({
  port,
  host: "127.0.0.1",
  hostname: "127.0.0.1",
  registerServerMethod: opcua.RegisterServerMethod.HIDDEN,
  serverCertificateManager: certificates,
  userCertificateManager: new opcua.OPCUACertificateManager({ rootFolder: "user-pki" }),
  // Low, so that every test with a few nodes depends on the client obeying them.
  serverCapabilities: { maxHistoryContinuationPoints: 1, operationLimits: { maxNodesPerRead: 4 } },
});
await server.initialize();
const { addressSpace } = server.engine;
const namespace = addressSpace.registerNamespace("urn:plant");
const variables = new Map();
const historyOptions = new Map();

// Reproduces what other servers do, with the options that `configureHistory` gives a node.
const readHistory = server.engine.historyRead.bind(server.engine);
server.engine.historyRead = async (context, request) => {
  const options = historyOptions.get(request.nodesToRead[0].nodeId.value) ?? {};
  const details = request.historyReadDetails;
  const fail = (status) => [new opcua.HistoryReadResult({ statusCode: opcua.StatusCodes[status] })];
  if (options.status && (options.failureCount === undefined || options.failureCount-- > 0)) {
    return fail(options.status);
  }
  if (options.timestamps && request.timestampsToReturn !== opcua.TimestampsToReturn[options.timestamps]) {
    return fail("BadTimestampNotSupported");
  }
  if (options.pageSize) details.numValuesPerNode = Math.min(details.numValuesPerNode || Infinity, options.pageSize);
  if (options.alwaysReturnBounds) details.returnBounds = true;
  if (options.exclusiveEnd) details.endTime = new Date(details.endTime - 1);
  const results = await readHistory(context, request);
  return options.emptyStatus && !results[0].historyData?.dataValues?.length ? fail(options.emptyStatus) : results;
};

const commands = {
  addNodes(directory, names) {
    const parent = namespace.addFolder(addressSpace.rootFolder.objects, { browseName: directory });
    for (const name of names) {
      const nodeId = new opcua.NodeId(opcua.NodeIdType.STRING, name, namespace.index);
      const variable = namespace.addVariable({ componentOf: parent, nodeId, browseName: { name }, dataType: "Double" });
      addressSpace.installHistoricalDataNode(variable, { maxOnlineValues: 100_000 });
      variables.set(name, variable);
    }
  },
  write(samples) {
    for (const [name, time, value, status] of samples) {
      variables.get(name).setValueFromSource({ dataType: "Double", value }, opcua.StatusCodes[status], new Date(time));
    }
  },
  read: (name) => variables.get(name).readValue().value.value,
  configureHistory: (name, options) => void historyOptions.set(name, options),
  trust: (certificate) => certificates.trustCertificate(Buffer.from(certificate, "base64")),
  getCertificatePath: () => server.certificateFile,
  countSessions: () => server.currentSessionCount,
};
const executeCommand = ([name, ...parameters]) => commands[name](...parameters);

for (const line of readFileSync("journal", { encoding: "utf8", flag: "a+" }).split("\n").filter(Boolean)) {
  await executeCommand(JSON.parse(line));
}
await server.start();
createServer(async (request, response) => {
  const line = await text(request);
  const result = await executeCommand(JSON.parse(line));
  appendFileSync("journal", `${line}\n`);
  response.end(JSON.stringify(result ?? null));
}).listen(controlPort, "127.0.0.1");
